// What makes adapters cheap at decode, checked on the programs of a real shape.
#include <gtest/gtest.h>

#include <algorithm>

#include "engine/runner/step_programs.h"
#include "isa/verifier.h"

namespace vdcores::testing {
namespace {

Program decode_program(int lora_depth) {
  ModelConfig config = named_shape("llama-3.1-8b").value();
  config.layers = 2;
  const ProgramFacts facts{.config = config,
                           .tensors = {config, 16, 8},
                           .machine = Machine::named("h100"),
                           .pages = 8,
                           .drawable_tokens = config.vocab,
                           .lora_tiles = 128};
  return compile_step(facts, {Stage::kWhole, {.rows = 8, .lora_depth = lora_depth}}).program;
}

int slots_of(const Program& program) { return program.shared.rings[static_cast<int>(Flow::kBulk)].slots; }

TEST(AdapterPrograms, AStepWithoutAdaptersHasNoneOfTheirOperators) {
  for (const NodeInfo& node : decode_program(0).nodes) EXPECT_FALSE(node.handler.starts_with("lora"));
}

TEST(AdapterPrograms, ACoreHasTwoMoreTasksInAPhaseAndWaitsForNoCounter) {
  const VerifiedProgram program(decode_program(1));
  const Program plain = decode_program(0);
  EXPECT_GE(slots_of(*program), slots_of(plain) - 2);
  for (size_t core = 0; core < plain.cores.size(); ++core) {
    const CoreStreams& streams = program->cores[core];
    EXPECT_LE(streams.tasks.size(), plain.cores[core].tasks.size() + size_t{2} * 4 * 2);
    for (int index = 0; index < std::ssize(streams.tasks); ++index) {
      const Task& task = streams.tasks[index];
      if (program->nodes[task.node].handler != "lora_up") continue;
      const Load& partials = *streams.load_of(task.inputs[2]);
      EXPECT_EQ(partials.link, Link::kPolled);
      EXPECT_LT(partials.after, index) << "the poll waits for the base product";
      EXPECT_GE(task.inputs[3].local, 0);
    }
  }
}

}  // namespace
}  // namespace vdcores::testing
