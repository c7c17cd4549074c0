// How the scheduler uses drafts. The harness checks every token against the reply without them.
#include "engine/harness.h"
#include "engine/speculation/methods.h"

namespace vdcores {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class Drafts : public testing::Test {
 protected:
  [[nodiscard]] int steps_with_drafts() const {
    return static_cast<int>(std::ranges::count_if(h_.runner->shapes, &FakeRunner::StepShape::drafts));
  }
  void never_spoil() {
    h_.spoils = [](RequestId /*id*/, int /*index*/) { return false; };
  }

  Harness h_{{.max_sequences = 16, .most_drafts = 7}};
};

TEST_F(Drafts, ThatAreAlwaysRightGiveEightTokensAStep) {
  never_spoil();
  const Output& last = h_.run(request_of(random_tokens(20, 1), 81)).last;
  EXPECT_EQ(h_.runner->shapes.size(), 1 + 10);
  EXPECT_EQ(last.drafted_tokens, 70);
  EXPECT_EQ(last.accepted_tokens, 70);
}

TEST_F(Drafts, ThatAreNeverRightBecomeRareAndComeBackOnceTheyAre) {
  h_.spoils = [](RequestId /*id*/, int index) { return index < 500; };
  const RequestId id = h_.add(request_of(random_tokens(20, 1), 1000));
  h_.step(480);
  EXPECT_EQ(h_.replies[id].last.accepted_tokens, 0);
  EXPECT_LT(steps_with_drafts(), 480 / 5);  // each costs a tenth more, so this is 2% in all
  // The other steps are queued ahead, as without speculation.
  EXPECT_GT(std::ranges::count(h_.runner->shapes, 1, &FakeRunner::StepShape::steps_ahead), 480 / 2);
  h_.finish();
  EXPECT_GT(h_.replies[id].last.accepted_tokens, 400);
}

TEST_F(Drafts, AreAcceptedUpToTheFirstThatIsWrong) {
  h_.spoils = [](RequestId /*id*/, int index) { return index % 4 == 0; };
  const Output& last = h_.run(request_of(random_tokens(20, 1), 41)).last;
  EXPECT_EQ(last.accepted_tokens, 30);
  EXPECT_EQ(h_.runner->shapes.size(), 1 + 10);
}

TEST_F(Drafts, AreNotRunPastMaxTokens) {
  never_spoil();
  for (int max_tokens = 1; max_tokens < 12; ++max_tokens) {
    const Harness::Reply& reply = h_.run(request_of(random_tokens(1024 - max_tokens, 1), max_tokens));
    EXPECT_EQ(reply.last.finish_reason, FinishReason::kLength);
    EXPECT_EQ(reply.last.drafted_tokens > 0, max_tokens > 2);
  }
}

TEST_F(Drafts, AfterAStopTokenAreDropped) {
  never_spoil();
  Request request = request_of(random_tokens(20, 1), 30);
  request.sampling.seed = 5;
  const std::vector<Token> endless = toy::reply_to(request, "");
  request.sampling.stop_token_ids = {endless[3]};
  Harness::Reply& reply = h_.replies[h_.add(request)];
  reply.expected = endless;  // which the drafts are taken from
  while (h_.engine.has_work()) h_.step();
  EXPECT_EQ(reply.tokens.size(), 4);
  EXPECT_EQ(reply.last.finish_reason, FinishReason::kStop);
  EXPECT_EQ(reply.last.accepted_tokens, 7);
}

TEST_F(Drafts, ShortenAsTheBatchGrows) {
  never_spoil();
  std::vector<int> longest;
  for (const int batch : {1, 6, 13}) {
    h_.runner->shapes.clear();
    for (int index = 0; index < batch; ++index) h_.add(request_of(random_tokens(2, index), 30));
    h_.step(3);
    longest.push_back(h_.runner->shapes.back().drafts / batch);
    h_.finish();
  }
  EXPECT_THAT(longest, ElementsAre(7, 3, 0));
}

TEST_F(Drafts, GoToTheSequencesThatAcceptThem) {
  const RequestId lucky = h_.add(request_of(random_tokens(2, 0), 200));
  h_.spoils = [=](RequestId id, int /*index*/) { return id != lucky; };
  for (int index = 1; index < 5; ++index) h_.add(request_of(random_tokens(2, index), 200));
  h_.step(15);
  const Output before = h_.replies[lucky].last;
  h_.step(5);
  EXPECT_EQ(h_.replies[lucky].last.accepted_tokens - before.accepted_tokens, 5 * 7);
  EXPECT_LE(h_.runner->shapes.back().drafts, 7 + 4);
  h_.finish();
}

TEST_F(Drafts, GoOnlyToRequestsWhoseMasksNeedNoneOfTheirTokens) {
  std::vector<Request> requests(4, request_of(random_tokens(5, 1), 60));
  requests[0].token_mask = stateful_mask();
  requests[1].sampling.bad_words = {{1, 2}};
  requests[2].sampling.bad_words = {{1}};
  requests[2].sampling.allowed_token_ids = {1, 2, 3};
  requests[3].sampling = {.max_tokens = 60, .min_tokens = 30, .allowed_token_ids = {{toy::kEos, 2}}};
  for (const Request& request : requests) h_.add(request);
  h_.finish();
  std::vector<bool> accepted;
  for (const auto& [id, reply] : h_.replies) accepted.push_back(reply.last.accepted_tokens > 0);
  EXPECT_THAT(accepted, ElementsAre(false, false, true, true));
}

TEST_F(Drafts, LeaveAReplyThatTheNextTurnReuses) {
  const std::vector<Token> prompt = random_tokens(20, 1);
  const std::vector<Token> reply = h_.run(request_of(prompt, 50)).tokens;
  EXPECT_EQ(h_.run(request_of(joined(prompt, reply), 20)).last.cached_tokens, 64);
}

class Lookup : public testing::Test {
 protected:
  std::vector<Token> drafts_after(std::vector<Token> text, RequestId id = 1) {
    if (!method_) method_ = open_draft_method({}, {.speculative_config = config_}, false);
    std::vector<Token> drafts;
    method_->guess({.id = id, .tokens = std::move(text), .slot = 0}, 4, drafts);
    return drafts;
  }

  SpeculativeConfig config_{.method = "ngram"};
  std::shared_ptr<DraftMethod> method_;
};

TEST_F(Lookup, TakesTheLongestMatchAndThenTheLatest) {
  EXPECT_THAT(drafts_after({1, 2, 3, 10, 11, 12, 13, 2, 3, 20, 21, 22, 1, 2, 3}, 1),
              ElementsAre(10, 11, 12, 13));
  EXPECT_THAT(drafts_after({1, 2, 3, 10, 11, 12, 13, 2, 3, 20, 21, 22, 9, 2, 3}, 2),
              ElementsAre(20, 21, 22, 9));
}

TEST_F(Lookup, FollowsATextThatGrowsAndGoesRoundALoop) {
  EXPECT_THAT(drafts_after({5}), IsEmpty());
  EXPECT_THAT(drafts_after({5, 6, 7, 5}), IsEmpty());
  EXPECT_THAT(drafts_after({5, 6, 7, 5, 6}), ElementsAre(7, 5, 6, 7));
}

TEST_F(Lookup, KeepsToTheLengthsThatAreAskedFor) {
  config_.prompt_lookup_min = config_.prompt_lookup_max = 1;
  EXPECT_THAT(drafts_after({1, 2, 10, 2, 20, 21, 22, 1, 2}), ElementsAre(20, 21, 22, 1));
}

}  // namespace
}  // namespace vdcores
