#include "engine/harness.h"

namespace vdcores {
namespace {

TEST(Pages, RequestsThatOverfillThePoolTogetherAllFinish) {
  for (const bool caching : {false, true}) {
    Harness h({.pages = 8}, {.enable_prefix_caching = caching});
    for (int i = 0; i < 12; ++i) h.add(request_of(random_tokens(10 + i, i), 118 - i));
    h.finish();
    EXPECT_GT(h.engine.stats().preemptions, 0);
    for (const auto& [id, reply] : h.replies) EXPECT_EQ(reply.last.cached_tokens, 0);
  }
}

TEST(Pages, ALargeRequestIsNotStarvedBySmallOnes) {
  Harness h({.pages = 8});
  h.add(request_of({1}, 10));
  const RequestId large = h.add(request_of(random_tokens(120, 1), 8));
  for (int i = 0; i < 30; ++i) {
    h.add(request_of({2}, 10));
    h.step();
  }
  EXPECT_TRUE(h.replies[large].last.finish_reason);
  h.finish();
}

TEST(Pages, StayHeldUntilTheStepPastAStopTokenEnds) {
  Harness h;
  Request request = request_of(random_tokens(kPageTokens, 1), 10);
  request.sampling.seed = 1;
  request.sampling.stop_token_ids = {toy::reply_to(request, "").front()};
  const RequestId id = h.add(request);
  h.step();
  EXPECT_EQ(h.replies[id].last.finish_reason, FinishReason::kStop);
  EXPECT_EQ(h.engine.stats().pages_used, 2);
  EXPECT_TRUE(h.engine.has_work());
  h.finish();
}

TEST(Pages, ThePoolGrowsOnlyOnDemand) {
  Harness uncached({}, {.enable_prefix_caching = false});
  Harness cached({.max_idle_pages = 10});
  for (int i = 0; i < 30; ++i) {
    for (Harness* h : {&uncached, &cached}) h->run(request_of(random_tokens(40, i), 8));
  }
  EXPECT_EQ(uncached.runner->highest_page, 3);
  EXPECT_THAT(cached.runner->highest_page, testing::AllOf(testing::Ge(10), testing::Le(13)));
}

TEST(PrefixCache, ReusesWholePagesButAlwaysRunsTheLastToken) {
  for (const auto& [length, reused] : {std::pair(15, 0), {16, 0}, {17, 16}, {32, 16}, {33, 32}}) {
    Harness h;
    EXPECT_EQ(cached_tokens(h, random_tokens(length, 1)), 0);
    EXPECT_EQ(cached_tokens(h, random_tokens(length, 1)), reused);
    EXPECT_EQ(h.runner->shapes.back().rows, length - reused);
  }
}

TEST(PrefixCache, CanBeTurnedOff) {
  Harness h({}, {.enable_prefix_caching = false});
  for (int i = 0; i < 2; ++i) EXPECT_EQ(cached_tokens(h, random_tokens(50, 1)), 0);
}

TEST(PrefixCache, AChatTurnReusesTheReplyBeforeIt) {
  Harness h;
  const auto first = random_tokens(20, 1);
  const auto history = joined(first, h.run(request_of(first, 50)).tokens);
  EXPECT_EQ(cached_tokens(h, joined(history, random_tokens(10, 2))), 64);
}

TEST(PrefixCache, TheLastTokenOfAReplyHasNoKv) {
  Harness h;
  const auto first = random_tokens(20, 1);
  const auto history = joined(first, h.run(request_of(first, 12)).tokens);
  EXPECT_EQ(cached_tokens(h, joined(history, {1})), 16);
}

TEST(PrefixCache, AnEqualPageAfterAnotherPrefixIsNoHit) {
  Harness h;
  const auto a = random_tokens(16, 1);
  const auto b = random_tokens(16, 2);
  const auto tail = random_tokens(17, 3);
  cached_tokens(h, joined(a, tail));
  cached_tokens(h, joined(b, {1}));
  EXPECT_EQ(cached_tokens(h, joined(b, tail)), 16);
  EXPECT_EQ(cached_tokens(h, tail), 0);
}

TEST(PrefixCache, EvictsTheTailOfTheLeastRecentlyUsed) {
  Harness h({.pages = 8});
  const auto a = random_tokens(49, 1);
  const auto b = random_tokens(49, 2);
  for (const auto& prompt : {a, b, a, random_tokens(33, 3)}) cached_tokens(h, prompt);
  EXPECT_EQ(cached_tokens(h, a), 48);
  EXPECT_EQ(cached_tokens(h, b), 32);
}

TEST(PrefixCache, RequestsThatArriveTogetherComputeASharedPromptOnce) {
  Harness h;
  const auto shared = random_tokens(320, 0);
  for (int i = 1; i <= 6; ++i) h.add(request_of(joined(shared, random_tokens(5, i)), 4));
  const RequestId unrelated = h.add(request_of({1}, 1));
  h.finish();
  for (RequestId id = 2; id <= 6; ++id) EXPECT_EQ(h.replies[id].last.cached_tokens, 320);
  EXPECT_EQ(h.replies[unrelated].ended_at_step, 1);
}

Request salted(const std::vector<Token>& prompt, const std::string& salt) {
  Request request = request_of(prompt, 1);
  request.cache_salt = salt;
  return request;
}

TEST(PrefixCache, NeverCrossesSalts) {
  Harness h;
  const auto prompt = random_tokens(40, 1);
  const std::string salts[] = {"", "a", "b", {'a', '\0'}, std::string(kMaxCacheSaltBytes, 'a')};
  for (const auto& salt : salts) EXPECT_EQ(h.run(salted(prompt, salt)).last.cached_tokens, 0);
  for (const auto& salt : salts) EXPECT_EQ(h.run(salted(prompt, salt)).last.cached_tokens, 32);
  EXPECT_THAT([&] { h.add(salted(prompt, salts[4] + "a")); }, refused_with("cache_salt has 1025 bytes"));
}

// The wait itself would tell that someone else has sent this prompt.
TEST(PrefixCache, NobodyWaitsForThePromptOfAnotherSalt) {
  Harness h;
  h.add(salted(random_tokens(320, 1), "a"));
  h.add(salted(random_tokens(320, 1), "b"));
  h.step();
  EXPECT_EQ(h.engine.stats().running, 2);
  h.finish();
}

TEST(PrefixCache, NeverCrossesAdapters) {
  Harness h;
  const auto prompt = random_tokens(40, 1);
  h.load_adapter("a", "first");
  h.load_adapter("b", "second");
  for (const char* adapter : {"", "a", "b"}) EXPECT_EQ(cached_tokens(h, prompt, adapter), 0);
  for (const char* adapter : {"", "a", "b"}) EXPECT_EQ(cached_tokens(h, prompt, adapter), 32);
  h.engine.unload_adapter("a");
  h.load_adapter("a", "third");
  EXPECT_EQ(cached_tokens(h, prompt, "a"), 0);
}

}  // namespace
}  // namespace vdcores
