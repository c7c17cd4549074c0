// Windows and blocks. The fake runner checks their content in every row.
#include "engine/harness.h"

namespace vdcores {
namespace {

TEST(Windows, ASequenceHoldsOnlyThePagesThatItCanRead) {
  Harness h({.windows = {{40, 100}}, .keeps_every_position = false});
  const RequestId id = h.add(request_of(random_tokens(300, 1), 500));
  while (h.replies[id].tokens.empty()) h.step();
  while (h.engine.has_work()) {
    ASSERT_LE(h.engine.stats().pages_used, pages_in_window(40));
    h.step();
  }
  h.finish();
}

TEST(Windows, OneWindowOfPagesServesAnyLength) {
  for (const int window : {1, 16, 17, 18, 40}) {
    Harness h({.windows = {{window, pages_in_window(window) + 1}}, .keeps_every_position = false});
    for (int i = 0; i < 3; ++i) h.add(request_of(random_tokens(200, i % 2), 100));
    h.finish();
    EXPECT_EQ(h.engine.logits({random_tokens(200, 1)}, 8).at(0).size(), 200 * toy::kVocab);
  }
}

TEST(Windows, APoolSmallerThanTheWindowLimitsTheLength) {
  Harness h({.windows = {{100, 5}}});
  EXPECT_THAT([&] { h.add(request_of({1}, 64)); }, refused_with("(kv_cache_tokens) holds 64"));
  EXPECT_EQ(h.run(request_of({1}, 63)).tokens.size(), 63);
}

TEST(Windows, APrefixIsReusedOnlyIfItsLastWindowIsCached) {
  const auto prompt = random_tokens(321, 1);
  const std::vector start(prompt.begin(), prompt.begin() + 65);
  Harness roomy({.windows = {{32, 100}}}), tight({.windows = {{32, 9}}});
  for (Harness* h : {&roomy, &tight}) {
    EXPECT_EQ(cached_tokens(*h, prompt), 0);
    EXPECT_EQ(cached_tokens(*h, prompt), 320);
  }
  EXPECT_EQ(cached_tokens(roomy, start), 64);
  EXPECT_EQ(cached_tokens(tight, start), 0);
}

TEST(Blocks, SurviveChunksPreemptionAndTheReuseOfSlots) {
  for (const int copies : {0, 2}) {
    Harness h({.pages = 10, .max_rows = 24, .max_sequences = 3, .has_blocks = true, .block_copies = copies});
    for (int i = 0; i < 9; ++i) h.add(request_of(random_tokens(40, i % 2), 90));
    h.finish();
    EXPECT_GT(h.engine.stats().preemptions, 0);
    const auto is_hit = [](const auto& entry) { return entry.second.last.cached_tokens > 0; };
    EXPECT_EQ(std::ranges::any_of(h.replies, is_hit), copies > 0);
    EXPECT_EQ(h.engine.logits(std::vector(5, random_tokens(9, 1)), 1).size(), 5);
  }
}

TEST(Blocks, SeveralChoicesComputeTheirPromptOnce) {
  Harness h({.has_blocks = true, .block_copies = 1});
  for (int i = 0; i < 4; ++i) h.add(request_of(random_tokens(200, 1), 20));
  h.finish();
  for (RequestId id = 2; id <= 4; ++id) EXPECT_EQ(h.replies[id].last.cached_tokens, 192);
}

TEST(Blocks, ServeTheNextTurnAlthoughItDropsTheEndOfThePrompt) {
  for (int length = 96; length < 112; ++length) {
    Harness h({.has_blocks = true, .block_copies = 1});
    const auto turn = random_tokens(length, 0);
    cached_tokens(h, joined(turn, random_tokens(4, 1)));
    EXPECT_GE(cached_tokens(h, joined(turn, random_tokens(30, 2))), 80) << length;
  }
}

TEST(Blocks, AreSavedWherePromptsPart) {
  Harness h({.has_blocks = true, .block_copies = 4});
  const auto system = random_tokens(100, 0);
  EXPECT_EQ(cached_tokens(h, joined(system, random_tokens(50, 1))), 0);
  EXPECT_EQ(cached_tokens(h, joined(system, random_tokens(50, 2))), 0);
  EXPECT_EQ(cached_tokens(h, joined(system, random_tokens(50, 3))), 96);
}

}  // namespace
}  // namespace vdcores
