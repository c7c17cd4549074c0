// Programs at published sizes, whose limits no small model reaches.
#include <gmock/gmock.h>

#include <algorithm>
#include <set>

#include "isa/tenancy.h"
#include "isa/verifier.h"
#include "support/shape_programs.h"

namespace vdcores::testing {
namespace {

ProgramKey prompt_of(int rows) { return {Stage::kLayers, {.rows = rows, .mode = AttentionMode::kCausal}}; }

TEST(PublishedShapes, CompileForPromptsOfAnySize) {
  for (const char* shape : {"qwen3-30b-a3b", "gpt-oss-20b", "qwen3.6-35b-a3b", "gemma-4-26b-a4b"}) {
    for (int rows = 32; rows <= 4096; rows *= 2)
      EXPECT_NO_THROW(VerifiedProgram(compile_shape(shape, "h100", prompt_of(rows))))
          << shape << ", " << rows;
    EXPECT_NO_THROW(compile_shape(shape, "rtx-4090", prompt_of(8192))) << shape;
  }
}

TEST(PublishedShapes, NameTheOptionWhenAStepIsTooLongForSharedMemory) {
  EXPECT_THAT([] { compile_shape("qwen3.6-35b-a3b", "rtx-4090", prompt_of(16384)); },
              ::testing::ThrowsMessage<InputError>(::testing::HasSubstr("a smaller max_num_batched_tokens")));
}

TEST(PublishedShapes, DoNotNameItWhenFewerRowsWouldFailToo) {
  using namespace ::testing;
  EXPECT_THAT([] { compile_shape("llama-3.2-1b", "h100", prompt_of(512), "shared_kib=16"); },
              ThrowsMessage<InputError>(AllOf(HasSubstr("bytes"), Not(HasSubstr("max_num_batched_tokens")))));
}

TEST(PublishedShapes, CallOneHandlerForProductsWithAndWithoutGelu) {
  std::set<std::string> handlers;
  for (const NodeInfo& node : compile_shape("gemma-4-31b", "h100", {}).nodes)
    if (node.handler.starts_with("linear")) handlers.insert(node.handler);
  EXPECT_THAT(handlers, ::testing::ElementsAre("linear_gelu<1>"));
}

TEST(PublishedShapes, WaitByCountersWherePollsCostMore) {
  const auto polls_for = [](const char* shape, int rows, const std::string& value) {
    const Program program = compile_shape(shape, "h100", {.shape = {.rows = rows}});
    return std::ranges::any_of(program.cores.back().flow(Flow::kSmall), [&](const Load& load) {
      return load.link == Link::kPolled && !load.is_held() &&
             program.tensors[load.tensor].name == "model.layers.0." + value;
    });
  };
  EXPECT_TRUE(polls_for("gpt-oss-20b", 1, "mlp.experts.norm"));
  EXPECT_FALSE(polls_for("qwen3-30b-a3b", 2, "mlp.experts.norm"));
  EXPECT_TRUE(polls_for("gemma-4-31b", 4, "post_attention_layernorm"));
  EXPECT_FALSE(polls_for("gemma-4-31b", 8, "post_attention_layernorm"));
  EXPECT_TRUE(polls_for("qwen3.8-27b", 8, "linear_attn.out_proj"));
}

// A norm's gain takes 10 KB here, and the bulk flow could not pass one that had no place yet.
TEST(PublishedShapes, LeaveHeldLoadsRoomToRunAhead) {
  const Program program = compile_shape("qwen3.8-27b", "h100", {.shape = {.rows = 8}});
  int waits = 0;
  for (const CoreStreams& core : program.cores)
    for (const Tenancy& held : tenancies(program, core))
      if (held.load >= 0 && held.flow == Flow::kBulk && held.first_task > 0)
        waits += core.flow(Flow::kBulk)[held.load].after == held.first_task ? 1 : 0;
  EXPECT_LT(waits, program.machine.cores);
}

TEST(PublishedShapes, KeepFewChunksInFlightOnlyForShortReadsOfExperts) {
  const auto in_flight = [](const char* shape, int rows, const char* schedule = "") {
    return compile_shape(shape, "h100", {.shape = {.rows = rows}}, schedule).pacing.urgent_in_flight;
  };
  EXPECT_LT(in_flight("qwen3.6-35b-a3b", 1), Pacing{}.urgent_in_flight);
  EXPECT_EQ(in_flight("qwen3.6-35b-a3b", 8), Pacing{}.urgent_in_flight);
  EXPECT_EQ(in_flight("qwen3.8-27b", 1), Pacing{}.urgent_in_flight);
  EXPECT_EQ(in_flight("qwen3.6-35b-a3b", 1, "urgent_in_flight=7"), 7);
}

}  // namespace
}  // namespace vdcores::testing
