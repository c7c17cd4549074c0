// Where decode's attention runs, beside the product before it.
#include <gtest/gtest.h>

#include <set>
#include <string_view>
#include <utility>

#include "support/shape_programs.h"

namespace vdcores::testing {
namespace {

Program decode_program(const char* shape, int rows, int lora_depth = 0) {
  return compile_shape(shape, "h100", {Stage::kWhole, {.rows = rows, .lora_depth = lora_depth}});
}

/// The first and the last core of the operator whose name ends so. It must have all between them too.
std::pair<int, int> cores_of(const Program& program, std::string_view name) {
  std::set<int> cores;
  for (int core = 0; core < std::ssize(program.cores); ++core)
    for (const Task& task : program.cores[core].tasks)
      if (program.nodes[task.node].name.ends_with(name)) cores.insert(core);
  if (cores.empty()) return {-1, -1};
  EXPECT_EQ(*cores.rbegin() - *cores.begin() + 1, std::ssize(cores)) << name;
  return {*cores.begin(), *cores.rbegin()};
}

TEST(Placement, AttentionThatNeedsFewCoresHasThemToItself) {
  const Program program = decode_program("llama-3.2-1b", 4);
  EXPECT_EQ(cores_of(program, "attention"), std::pair(0, 31));
  EXPECT_EQ(cores_of(program, "v_proj"), std::pair(32, 131));
}

TEST(Placement, AShortProductLeavesAttentionTheCoresThatItCanSpare) {
  for (const int lora_depth : {0, 1}) {
    const Program program = decode_program("llama-3.2-1b", 8, lora_depth);
    EXPECT_EQ(cores_of(program, "attention"), std::pair(68, 131));
    EXPECT_EQ(cores_of(program, "v_proj"), std::pair(0, 95));
  }
}

TEST(Placement, ALongProductKeepsAllCores) {
  const Program program = decode_program("llama-3.1-8b", 8);
  EXPECT_EQ(cores_of(program, "attention"), std::pair(68, 131));
  EXPECT_EQ(cores_of(program, "v_proj"), std::pair(0, 131));
}

}  // namespace
}  // namespace vdcores::testing
