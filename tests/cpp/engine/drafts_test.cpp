// How the scheduler uses drafts. The harness checks every token against the reply without them.
#include "engine/harness.h"

namespace vdcores {
namespace {

using testing::ElementsAre;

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
  EXPECT_EQ(h_.replies.at(1).ended_at_step, 1 + 10);
  EXPECT_EQ(last.drafted_tokens, 70);
  EXPECT_EQ(last.accepted_tokens, 70);
}

TEST_F(Drafts, ThatAreNeverRightBecomeRareAndComeBackOnceTheyAre) {
  h_.spoils = [](RequestId /*id*/, int index) { return index < 500; };
  const RequestId id = h_.add(request_of(random_tokens(20, 1), 1000));
  h_.step(480);
  EXPECT_EQ(h_.replies[id].last.accepted_tokens, 0);
  EXPECT_LT(steps_with_drafts(), 480 / 5);  // each costs a tenth more, so this is 2% in all
  h_.finish();
  EXPECT_GT(h_.replies[id].last.accepted_tokens, 400);
}

TEST_F(Drafts, AreQueuedWhileThoseBeforeThemAreUnsettled) {
  h_.run(request_of(random_tokens(20, 1), 200));
  const std::vector<FakeRunner::StepShape>& shapes = h_.runner->shapes;
  EXPECT_GT(steps_with_drafts(), 40);
  for (size_t step = 1; step < shapes.size(); ++step) {
    EXPECT_EQ(shapes[step].steps_ahead, 1) << step;
    EXPECT_EQ(shapes[step].unsettled, shapes[step - 1].drafts) << step;
  }
}

TEST_F(Drafts, AreAcceptedUpToTheFirstThatIsWrong) {
  h_.spoils = [](RequestId /*id*/, int index) { return index % 4 == 0; };
  const Output& last = h_.run(request_of(random_tokens(20, 1), 41)).last;
  EXPECT_EQ(last.accepted_tokens, 30);
  EXPECT_EQ(h_.replies.at(1).ended_at_step, 1 + 10);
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

/// An engine on a card where speculation costs `dearness` times what is estimated. A plain step takes 1.
class TimedHarness : public Harness {
 public:
  TimedHarness(const Sizes& sizes, float dearness) : Harness(sizes) {
    runner->time_of = [=, this](const FakeRunner::StepShape& shape) {
      const StepCosts& costs = runner->limits().costs;
      const float of_preparing = sizes.looks_up && shape.prepares_drafts ? costs.of_preparing : 0;
      const float whole = 1 + dearness * (shape.drafts > 0 ? costs.of_drafts[shape.drafts] : of_preparing);
      seconds_ += whole;
      return StepTime{whole + (steps == late_step ? 1000.F : 0.F), shape.drafts > 0 ? whole : 1};
    };
  }

  /// Of a whole reply, over that without speculation.
  float time_of_reply(int tokens) {
    seconds_ = 0;
    run(request_of(random_tokens(20, 1), tokens));
    return seconds_ / static_cast<float>(tokens);
  }

  int late_step = kNone;  ///< The host is held up during it.

 private:
  float seconds_ = 0;
};

// By the estimates these drafts pay well: half are right, and a round costs a tenth more than a step.
TEST(DraftCosts, StayWithinTwoPercentHoweverWrongTheEstimatesAre) {
  for (const bool looks_up : {false, true})
    for (const float dearness : {1.F, 4.F, 15.F, 40.F}) {
      TimedHarness h({.pages = 300, .max_model_len = 4096, .most_drafts = 7, .looks_up = looks_up}, dearness);
      h.spoils = [](RequestId id, int index) { return toy::mix(id, index) % 2 == 0; };
      h.runner->match_before = [](int /*index*/) { return 3; };
      EXPECT_LT(h.time_of_reply(4000), dearness == 1 ? 0.95 : 1.02) << looks_up << ' ' << dearness;
    }
}

TEST(DraftCosts, AreNotPaidFromWhatAnEarlierRequestSaved) {
  TimedHarness h({.most_drafts = 7}, 15);
  h.spoils = [](RequestId id, int index) { return id > 1 && toy::mix(id, index) % 2 == 0; };
  EXPECT_LT(h.time_of_reply(800), 0.4);
  EXPECT_LT(h.time_of_reply(800), 1.02);
}

TEST(DraftCosts, OfOneStepInWhichTheHostWasHeldUpStopNoDrafts) {
  TimedHarness h({.most_drafts = 7}, 1);
  h.spoils = [](RequestId /*id*/, int /*index*/) { return false; };
  h.late_step = 20;
  EXPECT_LT(h.time_of_reply(800), 0.15);
}

// There a row costs much, and waiting nothing.
TEST(Lookups, OnTheHostsOwnCoresAreAwaitedSoThatNoDraftLacksAMatch) {
  Harness h({.most_drafts = 7, .runs_beside_host = false, .looks_up = true});
  h.spoils = [](RequestId /*id*/, int index) { return index >= 50; };
  h.runner->match_before = [](int index) { return index <= 50 ? 16 : 0; };
  const Output& last = h.run(request_of(random_tokens(20, 1), 100)).last;
  EXPECT_GT(last.accepted_tokens, 35);
  EXPECT_LE(last.drafted_tokens, last.accepted_tokens + 7);
}

TEST(Lookups, FollowFewStepsWhereNothingRepeatsAndSoonFindWhatDoes) {
  constexpr int kFirstCopied = 600;
  TimedHarness h({.most_drafts = 7, .looks_up = true}, 1);
  h.spoils = [](RequestId /*id*/, int index) { return index < kFirstCopied; };
  h.runner->match_before = [](int index) {
    return index < kFirstCopied + 2 ? 0 : std::min(index - kFirstCopied, 16);
  };
  EXPECT_LT(h.time_of_reply(kFirstCopied), 1.005);
  EXPECT_EQ(h.replies.at(1).last.drafted_tokens, 0);
  EXPECT_GT(h.run(request_of(random_tokens(20, 1), kFirstCopied + 400)).last.accepted_tokens, 330);
}

}  // namespace
}  // namespace vdcores
