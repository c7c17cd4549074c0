// Scoring, barred tokens, priorities and pauses. The harness checks every reply and score.
#include <set>

#include "engine/harness.h"
#include "engine/request_queue.h"

namespace vdcores {
namespace {

Request scored(std::vector<Token> prompt, int max_tokens, int top = 0) {
  Request request = request_of(std::move(prompt), max_tokens);
  request.sampling.prompt_logprobs = top;
  return request;
}

TEST(Scoring, CoversEveryTokenAtPageAndChunkEdges) {
  Harness h({.max_model_len = 140});
  for (const int prompt : {1, 2, 8, 9, 10, 16, 17, 18, 65, 129})
    for (const int reply : {0, 1, 3}) h.add(scored(random_tokens(prompt, prompt), reply));
  h.finish();
  const auto& whole_context = h.run(scored(random_tokens(140, 1), 0, 2));
  EXPECT_EQ(whole_context.last.finish_reason, FinishReason::kLength);
  ASSERT_EQ(whole_context.scores.size(), 139);
  EXPECT_EQ(whole_context.scores.back().top_logprobs.size(), 2);
}

TEST(Scoring, RunsACachedPrefixAgainAndLeavesOneForOthers) {
  Harness h;
  const auto prompt = random_tokens(50, 1);
  h.run(scored(prompt, 0));
  EXPECT_EQ(cached_tokens(h, prompt), 48);
  EXPECT_EQ(h.run(scored(prompt, 2)).scores.size(), 49);
}

TEST(Scoring, GoesOnWhereItWasPreempted) {
  for (const bool caching : {false, true}) {
    Harness h({.pages = 12, .max_sequences = 2}, {.enable_prefix_caching = caching});
    h.add(request_of({1}, 100));
    const RequestId id = h.add(scored(random_tokens(150, 1), 2));
    while (h.engine.has_work() && h.engine.stats().preemptions == 0) h.step();
    ASSERT_FALSE(h.replies[id].last.token);
    h.finish();
    EXPECT_EQ(h.replies[id].scores.size(), 149);
  }
}

TEST(Scoring, ALongPromptDoesNotHoldUpOthers) {
  Harness h;
  h.add(scored(random_tokens(1000, 1), 0));
  h.step();
  const RequestId id = h.add(request_of(random_tokens(20, 2), 1));
  h.finish();
  EXPECT_EQ(h.replies[id].ended_at_step, 3);
}

TEST(Scoring, NoTokensAndNoScoresTakeNoStep) {
  Harness h;
  EXPECT_EQ(h.run(request_of({1, 2}, 0)).last.finish_reason, FinishReason::kLength);
  EXPECT_TRUE(h.runner->shapes.empty());
}

TEST(BarredTokens, MinTokensPutsOffTheEnd) {
  Harness h;
  std::set<size_t> lengths;
  for (int i = 0; i < 20; ++i) {
    const SamplingParams sampling{
        .max_tokens = 50, .stop_token_ids = {9}, .min_tokens = 5, .allowed_token_ids = {{3, toy::kEos, 9}}};
    lengths.insert(h.run({{1}, sampling}).tokens.size());
  }
  EXPECT_EQ(*lengths.begin(), 6);
}

TEST(BarredTokens, MinTokensYieldsToAMaskThatCanOnlyEnd) {
  Harness h;
  h.engine.add({{1}, {.min_tokens = 5}, "", [](auto, auto allowed) { allowed[0] = 1U << toy::kEos; }});
  EXPECT_EQ(h.engine.step().at(0).finish_reason, FinishReason::kStop);
}

TEST(BarredTokens, WordsAreMatchedAcrossStepsAndPreemption) {
  Harness h({.pages = 8});
  for (int i = 0; i < 30; ++i) {
    Request request = request_of({1, 2}, 60);
    request.sampling.allowed_token_ids = {{1, 2, 3, 4, 40}};
    request.sampling.begin_suppress_tokens = {40};
    (i % 2 == 0 ? request.sampling.bad_words : request.sampling.bad_words_ids) = {{4}, {2, 3}, {1, 2, 1}};
    h.add(request);
  }
  h.finish();
  EXPECT_GT(h.engine.stats().preemptions, 0);
  std::set<Token> beginnings[2];
  for (const auto& [id, reply] : h.replies) beginnings[(id - 1) % 2].insert(reply.tokens.front());
  EXPECT_THAT(beginnings[0], testing::ElementsAre(1, 2, 3));
  EXPECT_THAT(beginnings[1], testing::ElementsAre(2));
}

TEST(BarredTokens, ADeadEndFailsItsRequest) {
  Harness h;
  h.engine.add({{1}, {.allowed_token_ids = {{3}}, .bad_words_ids = {{1, 3}}}});
  EXPECT_THAT(h.engine.step().at(0).error, testing::HasSubstr("no token can follow"));
}

Request with_priority(int priority, int max_tokens = 2) {
  Request request = request_of({1}, max_tokens);
  request.priority = priority;
  return request;
}

TEST(Priority, TheLowestStartsFirstAndEqualOnesInOrder) {
  Harness h({.max_sequences = 1});
  for (const int priority : {5, 0, INT32_MIN, 0, INT32_MAX}) h.add(with_priority(priority));
  h.finish();
  std::map<int, RequestId> by_end;
  for (const auto& [id, reply] : h.replies) by_end[reply.ended_at_step] = id;
  std::vector<RequestId> order;
  for (const auto& [step, id] : by_end) order.push_back(id);
  EXPECT_THAT(order, testing::ElementsAre(3, 2, 4, 1, 5));
}

TEST(Priority, StarvesNobody) {
  Harness h({.max_sequences = 1});
  const RequestId last = h.add(with_priority(INT32_MAX));
  for (int i = 0; i < 200; ++i) h.add(with_priority(INT32_MIN));
  h.finish();
  const auto ended_sooner = [&](const auto& entry) {
    return entry.second.ended_at_step < h.replies[last].ended_at_step;
  };
  EXPECT_EQ(std::ranges::count_if(h.replies, ended_sooner), RequestQueue::kMostOvertakes);
}

TEST(Priority, DecidesWhoIsPreempted) {
  Harness h({.pages = 8});
  h.add(with_priority(0, 60));
  const RequestId minor = h.add(with_priority(1, 60));
  h.step();
  const RequestId youngest = h.add(with_priority(0, 60));
  h.finish();
  EXPECT_LT(h.replies[youngest].ended_at_step, h.replies[minor].ended_at_step);
}

TEST(Pause, FreesWhatARequestHoldsAndKeepsItsReply) {
  Harness h({.max_sequences = 1, .adapter_slots = 1});
  for (const char* name : {"a", "b"}) h.load_adapter(name, name);
  const RequestId resumed = h.add(request_of(random_tokens(40, 1), 50, "a"));
  const RequestId cancelled = h.add(request_of({1}, 50));
  const RequestId other = h.add(request_of({1}, 5, "b"));
  h.engine.set_paused(cancelled, true);
  h.step(10);
  h.engine.set_paused(resumed, true);
  for (int i = 0; i < 100 && h.engine.has_work(); ++i) h.step();
  ASSERT_FALSE(h.engine.has_work());
  EXPECT_TRUE(h.replies[other].last.finish_reason);
  EXPECT_LE(h.replies[resumed].tokens.size(), 11);
  EXPECT_EQ(h.engine.stats().waiting, 2);
  EXPECT_EQ(h.engine.stats().pages_used, 0);
  h.engine.cancel(cancelled);
  EXPECT_TRUE(h.engine.has_work());
  h.engine.set_paused(resumed, false);
  h.finish();
  EXPECT_EQ(h.replies[resumed].last.cached_tokens, 0);
}

TEST(Cancel, StopsALongPromptWithinAStep) {
  Harness h;
  const RequestId id = h.add(scored(random_tokens(1000, 1), 1));
  h.step();
  const size_t submitted = h.runner->shapes.size();
  h.engine.cancel(id);
  h.finish();
  EXPECT_EQ(h.runner->shapes.size(), submitted);
}

}  // namespace
}  // namespace vdcores
