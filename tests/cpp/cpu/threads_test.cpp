#include <gtest/gtest.h>

#include "ops/backends/backends.h"
#include "support/engines.h"
#include "support/plain_model.h"

namespace vdcores::testing {
namespace {

// With more threads than processors or than cores, threads keep taking over one another's cores.
TEST(Threads, LogitsDoNotDependOnWhichThreadRunsACore) {
  const ModelSource model = tiny_model({.hidden = 128, .inner = 256});
  const std::vector<std::vector<Token>> sequences = {random_tokens(40, model.config.vocab, 1)};
  for (const int rows_per_step : {1, 20}) {
    const auto logits_on = [&](int threads) {
      return engine_on(open_cpu(threads, Machine::cpu(6)), model).logits(sequences, rows_per_step);
    };
    const auto expected = logits_on(1);
    for (const int threads : {2, 6, 19}) EXPECT_EQ(logits_on(threads), expected) << threads << " threads";
  }
}

}  // namespace
}  // namespace vdcores::testing
