// The engine on a real runner, while it loads and when a step fails.
#include <gmock/gmock.h>

#include <algorithm>

#include "isa/signature.h"
#include "ops/attention/rope.h"
#include "ops/backends/backends.h"
#include "runtime/cpu/cpu_backend.h"
#include "support/devices.h"
#include "support/engines.h"
#include "support/plain_model.h"

namespace vdcores::testing {
namespace {

using ::testing::HasSubstr;

std::vector<Output> finish(Engine& engine) {
  std::vector<Output> outputs;
  while (engine.has_work()) std::ranges::copy(engine.step(), std::back_inserter(outputs));
  return outputs;
}

std::vector<std::optional<Token>> reply_of(Engine& engine) {
  engine.add({{5}, {.max_tokens = 4, .temperature = 0}});
  std::vector<std::optional<Token>> tokens;
  for (const Output& output : finish(engine)) tokens.push_back(output.token);
  return tokens;
}

TEST(Recovery, AStepThatFailsBehindAnotherEndsItsRequestsAndTheNextWorks) {
  // Without the wide handlers, the first step that has a prompt of several tokens is refused.
  Handlers narrow = built_in_handlers();
  std::ranges::replace(narrow.names, handler_name<RotateAndAppend<>>(), "absent");
  Engine engine = engine_on(cpu::make_backend(narrow, 2), tiny_model({}));
  const auto expected = reply_of(engine);
  ASSERT_EQ(expected.size(), 4);

  engine.add({{5}, {.max_tokens = 50, .temperature = 0}});
  engine.step();
  engine.add({{1, 2, 3}, {.max_tokens = 4, .temperature = 0}});
  const std::vector<Output> outputs = finish(engine);
  EXPECT_EQ(std::ranges::count(outputs, FinishReason::kError, &Output::finish_reason), 2);
  EXPECT_THAT(outputs.back().error, HasSubstr("handlers"));
  EXPECT_EQ(engine.stats().pages_used, 0);
  EXPECT_EQ(reply_of(engine), expected);
}

TEST(Loading, ReportsProgressUpToTheWhole) {
  std::vector<int64_t> done;
  int64_t whole = 0;
  engine_on(open(Device::kCpu), tiny_model({}), {.on_progress = [&](int64_t bytes, int64_t total) {
              done.push_back(bytes);
              whole = total;
            }});
  ASSERT_GT(done.size(), 1);
  EXPECT_TRUE(std::ranges::is_sorted(done));
  EXPECT_EQ(done.back(), whole);
}

}  // namespace
}  // namespace vdcores::testing
