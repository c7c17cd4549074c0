#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <optional>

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

TEST(Threads, AForkedProcessIsRefusedAndDoesNotHang) {
  std::optional engine = engine_on(open_cpu(2), tiny_model({}));
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    try {
      engine->logits({{1}}, 1);
    } catch (const DeviceError& error) {
      engine.reset();
      _exit(std::string(error.what()).find("fork") == std::string::npos ? 1 : 0);
    }
    _exit(2);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(engine->logits({{1}}, 1).size(), 1);
}

}  // namespace
}  // namespace vdcores::testing
