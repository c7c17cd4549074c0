#include <random>

#include "engine/harness.h"

namespace vdcores {
namespace {

constexpr int kAdapters = 6;

/// Random arrivals, cancellations, adapter swaps and faults, on a pool that is too small.
class Soak {
 public:
  explicit Soak(uint64_t seed) : random_(seed) {
    h.expects_errors = true;
    for (int i = 0; i < kAdapters; ++i) h.load_adapter(std::to_string(i), std::to_string(random_()));
  }

  void run(size_t requests) {
    while (h.replies.size() < requests && !testing::Test::HasFailure()) {
      const int burst = one_in(4) && h.engine.stats().waiting < 12 ? 1 + below(4) : 0;
      for (int i = 0; i < burst && h.replies.size() < requests; ++i) newest_ = h.add(random_request());
      if (one_in(10)) h.engine.cancel(newest_ - below(25));
      if (one_in(200)) swap_adapter();
      if (one_in(2000)) h.runner->fault_next_collect = true;
      h.step();
    }
    h.finish();
  }

  Harness h{{.pages = 24, .max_rows = 48, .max_rows_while_decoding = 24, .max_model_len = 256}};

 private:
  int below(int bound) { return static_cast<int>(random_() % bound); }
  bool one_in(int odds) { return below(odds) == 0; }

  Request random_request() {
    Request request = request_of(random_tokens(below(70), below(4)), 1 + below(60));
    for (int i = below(20); i >= 0; --i) request.prompt_token_ids.push_back(below(2));
    request.sampling.ignore_eos = one_in(2);
    if (one_in(3)) request.adapter = std::to_string(below(kAdapters));
    if (one_in(5)) request.token_mask = stateful_mask();
    return request;
  }

  void swap_adapter() {
    const std::string name = std::to_string(below(kAdapters));
    h.engine.unload_adapter(name);
    h.load_adapter(name, std::to_string(random_()));
  }

  std::mt19937_64 random_;
  RequestId newest_ = 0;
};

TEST(Soak, EveryRequestIsAccountedForAndEveryPageComesBack) {
  Soak soak(1);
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

}  // namespace
}  // namespace vdcores
