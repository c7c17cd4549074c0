// What makes adapters cheap at decode, checked on the programs of a real shape.
#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "isa/verifier.h"
#include "support/shape_programs.h"

namespace vdcores::testing {
namespace {

Program compile_for(const char* machine, const ProgramKey& key) {
  return compile_shape("llama-3.1-8b", machine, key);
}

Program decode_program(int lora_depth) {
  return compile_for("h100", {Stage::kWhole, {.rows = 8, .lora_depth = lora_depth}});
}

int slots_of(const Program& program) { return program.shared.rings[static_cast<int>(Flow::kBulk)].slots; }

TEST(AdapterPrograms, AStepWithoutAdaptersHasNoneOfTheirOperators) {
  for (const NodeInfo& node : decode_program(0).nodes) EXPECT_FALSE(node.handler.starts_with("lora"));
}

TEST(AdapterPrograms, ACoreHasOneMoreTaskInAPhaseAndWaitsForNoCounter) {
  const VerifiedProgram program(decode_program(1));
  const Program plain = decode_program(0);
  EXPECT_GE(slots_of(*program), slots_of(plain) - 2);
  for (size_t core = 0; core < plain.cores.size(); ++core) {
    const CoreStreams& streams = program->cores[core];
    EXPECT_LE(streams.tasks.size(), plain.cores[core].tasks.size() + size_t{2} * 4);
    for (int index = 0; index < std::ssize(streams.tasks); ++index) {
      const Task& task = streams.tasks[index];
      if (program->nodes[task.node].handler != "lora_up") continue;
      const Load& reduced = *streams.load_of(task.inputs[2]);
      EXPECT_EQ(reduced.link, Link::kPolled);
      EXPECT_LT(reduced.after, index) << "the poll waits for the base product";
      EXPECT_GE(task.inputs[3].local, 0);
    }
  }
}

TEST(AdapterPrograms, FactorsHaveCoresOfTheirOwn) {
  const Program program = decode_program(1);
  for (const CoreStreams& streams : program.cores) {
    std::set<std::string> names;
    for (const Task& task : streams.tasks) names.insert(program.nodes[task.node].name);
    for (const std::string& name : names)
      EXPECT_FALSE(name.ends_with(".lora") && names.contains(name.substr(0, name.rfind('.')) + ".base"))
          << name;
  }
  EXPECT_EQ(std::ranges::count(program.nodes, "lora_down<8>", &NodeInfo::handler), 2 * 4);
}

TEST(AdapterPrograms, TheLargestRankFitsASmallCard) {
  EXPECT_NO_THROW(VerifiedProgram(compile_for("rtx-4090", {Stage::kWhole, {.rows = 8, .lora_depth = 16}})));
  EXPECT_NO_THROW(VerifiedProgram(compile_for(
      "rtx-4090", {Stage::kLayers, {.rows = 256, .mode = AttentionMode::kCausal, .lora_depth = 16}})));
}

TEST(AdapterPrograms, EveryDepthThatAStepNeedsIsLoadedAhead) {
  for (const int rows : {1, 8, 16})
    for (int most = 1; most <= 16; ++most)
      for (int tiles = 1; tiles <= most; ++tiles)
        for (const int users : {1, rows}) {
          const int depth = LoraPlan::depth_for(rows, std::vector<Span>(users, {0, tiles}));
          EXPECT_EQ(std::ranges::count(LoraPlan::depths_for(rows, most), depth), 1);
        }
}

}  // namespace
}  // namespace vdcores::testing
