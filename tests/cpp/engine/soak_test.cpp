#include <random>

#include "engine/harness.h"

namespace vdcores {
namespace {

constexpr int kAdapters = 6;

Sizes cramped() { return {.pages = 24, .max_rows = 48, .max_rows_while_decoding = 24, .max_model_len = 256}; }

/// Random arrivals, cancellations, adapter swaps and faults, on a pool that is too small.
class Soak {
 public:
  Soak(uint64_t seed, const Sizes& sizes) : h(sizes), random_(seed) {
    h.expects_errors = true;
    for (int i = 0; i < kAdapters; ++i) h.load_adapter(std::to_string(i), std::to_string(random_()));
  }

  void run(size_t requests) {
    while (h.replies.size() < requests && !testing::Test::HasFailure()) {
      const int burst = one_in(4) && h.engine.stats().waiting < 12 ? 1 + below(4) : 0;
      for (int i = 0; i < burst && h.replies.size() < requests; ++i) newest_ = h.add(random_request());
      if (one_in(10)) h.engine.cancel(newest_ - below(25));
      if (one_in(10)) h.engine.set_paused(paused_.emplace_back(newest_ - below(25)), true);
      if (one_in(8)) resume_one();
      if (one_in(200)) swap_adapter();
      if (one_in(2000)) h.runner->fault_next_collect = true;
      h.step();
    }
    while (!paused_.empty()) resume_one();
    h.finish();
  }

  Harness h;

 private:
  int below(int bound) { return static_cast<int>(random_() % bound); }
  bool one_in(int odds) { return below(odds) == 0; }

  Request random_request() {
    Request request = request_of(random_tokens(below(70), below(4)), 1 + below(60));
    for (int i = below(20); i >= 0; --i) request.prompt_token_ids.push_back(below(2));
    request.sampling.ignore_eos = one_in(2);
    if (one_in(3)) request.adapter = std::to_string(below(kAdapters));
    if (one_in(5)) request.token_mask = stateful_mask();
    if (one_in(4)) request.priority = below(3);
    if (one_in(8)) request.sampling.min_tokens = below(request.sampling.max_tokens.value_or(1));
    if (one_in(8)) request.sampling.prompt_logprobs = below(3);
    if (one_in(30) && request.sampling.min_tokens == 0) request.sampling.max_tokens = 0;
    return request;
  }

  void resume_one() {
    if (paused_.empty()) return;
    h.engine.set_paused(paused_.back(), false);
    paused_.pop_back();
  }

  void swap_adapter() {
    const std::string name = std::to_string(below(kAdapters));
    h.engine.unload_adapter(name);
    h.load_adapter(name, std::to_string(random_()));
  }

  std::mt19937_64 random_;
  RequestId newest_ = 0;
  std::vector<RequestId> paused_;
};

TEST(Soak, EveryRequestIsAccountedForAndEveryPageComesBack) {
  Sizes sizes = cramped();
  sizes.tile_rows = 16;
  Soak soak(1, sizes);
  soak.run(10'000);
  EXPECT_EQ(soak.h.replies.size(), 10'000);
  EXPECT_EQ(soak.h.runner->registered_adapters(), kAdapters);

  // The run means little unless it went down each path.
  std::map<FinishReason, int> endings;
  int cache_hits = 0;
  for (const auto& [id, reply] : soak.h.replies) {
    ++endings[reply.last.finish_reason.value()];
    cache_hits += reply.last.cached_tokens > 0 ? 1 : 0;
  }
  EXPECT_GT(endings[FinishReason::kLength], 1000);
  EXPECT_GT(endings[FinishReason::kStop], 500);
  EXPECT_GT(endings[FinishReason::kCancelled], 500);
  EXPECT_GT(endings[FinishReason::kError], 20);
  EXPECT_GT(cache_hits, 500);
  EXPECT_GT(soak.h.engine.stats().preemptions, 100);
}

TEST(Soak, WindowsAndBlocksHoldWhatEachRowNeeds) {
  std::vector<Sizes> models(4, cramped());
  models[0].windows = {{20, 13}};
  models[1].windows = {{1, 9}, {33, 9}};
  models[1].pages = 200;
  models[1].keeps_every_position = false;
  models[2].has_blocks = models[3].has_blocks = true;
  models[2].block_copies = models[3].block_copies = 6;
  models[3].windows = {{16, 20}};
  for (uint64_t seed = 0; const Sizes& sizes : models) {
    Soak soak(++seed, sizes);
    soak.run(1500);
    // Late hits show that no page or copy has been lost to the cache.
    const auto is_late_hit = [](const auto& entry) {
      return entry.first > 1000 && entry.second.last.cached_tokens > 0;
    };
    EXPECT_GT(std::ranges::count_if(soak.h.replies, is_late_hit), 5) << seed;
    EXPECT_GT(soak.h.engine.stats().preemptions, 5) << seed;
  }
}

TEST(Soak, RejectedDraftsLeaveNoTrace) {
  std::vector<Sizes> models(3, cramped());
  models[1].windows = {{1, 9}, {20, 11}};
  models[2].has_blocks = true;
  models[2].block_copies = 6;
  for (uint64_t seed = 0; Sizes& sizes : models) {
    sizes.most_drafts = 7;
    sizes.looks_up = seed == 1;
    Soak soak(++seed, sizes);
    soak.h.runner->match_before = [](int /*index*/) { return 16; };
    soak.run(3000);
    int drafted = 0, accepted = 0, cache_hits = 0;
    for (const auto& [id, reply] : soak.h.replies) {
      drafted += reply.last.drafted_tokens, accepted += reply.last.accepted_tokens;
      cache_hits += reply.last.cached_tokens > 0 ? 1 : 0;
    }
    EXPECT_GT(accepted, 2000) << seed;
    EXPECT_GT(drafted - accepted, 2000) << seed;
    EXPECT_GT(cache_hits, 20) << seed;
    EXPECT_GT(soak.h.engine.stats().preemptions, 5) << seed;
  }
}

}  // namespace
}  // namespace vdcores
