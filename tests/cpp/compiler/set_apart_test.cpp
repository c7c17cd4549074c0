// Where the small products that every core waits for are run, at published sizes.
#include <algorithm>
#include <cstring>

#include "compiler/listings.h"
#include "ops/experts/plan.h"
#include "support/shape_programs.h"

namespace vdcores::testing {
namespace {

class SetApart : public ::testing::Test {
 protected:
  std::vector<int> cores(const std::string& name) const {
    return cores_of(program_, "model.layers.1." + name);
  }
  bool share_a_core(const std::string& one, const std::string& other) const {
    const std::vector<int> ones = cores(one), others = cores(other);
    EXPECT_FALSE(ones.empty() || others.empty()) << one << ", " << other;
    return std::ranges::find_first_of(ones, others) != ones.end();
  }
  ptrdiff_t turn_of(const std::string& name) const {
    return std::ranges::find(program_.nodes, "model.layers.1." + name, &NodeInfo::name) -
           program_.nodes.begin();
  }

  Program program_ = compile_shape("qwen3.6-35b-a3b", "h100", {});
};

TEST_F(SetApart, TheGatesOfADeltaRuleFromItsLargeProduct) {
  EXPECT_FALSE(share_a_core("linear_attn.in_proj_b+in_proj_a", "linear_attn.in_proj_qkv+in_proj_z"));
}

TEST_F(SetApart, ALoneRowsDeltaRuleFromBothOfItsProducts) {
  EXPECT_FALSE(share_a_core("linear_attn.delta_rule", "linear_attn.in_proj_qkv+in_proj_z"));
  EXPECT_FALSE(share_a_core("linear_attn.delta_rule", "linear_attn.in_proj_b+in_proj_a"));
}

TEST_F(SetApart, AttentionOfAFewRowsFromItsProductAndTheRouter) {
  program_ = compile_shape("qwen3-30b-a3b", "h100", {.shape = {.rows = 8}});
  EXPECT_FALSE(share_a_core("self_attn.attention", "self_attn.o_proj"));
  EXPECT_FALSE(share_a_core("self_attn.attention", "mlp.gate"));
  EXPECT_FALSE(share_a_core("self_attn.o_proj", "mlp.gate"));
}

TEST_F(SetApart, OnlyCoresThatAreIdleBesideTheRouterRehearse) {
  program_ = compile_shape("qwen3-30b-a3b", "h100", {.shape = {.rows = 8}});
  const auto rehearses = [&](int core) {
    const auto route =
        std::ranges::find(program_.cores[core].tasks, turn_of("mlp.experts.route"), &Task::node);
    experts::Plan plan{};
    std::memcpy(&plan, route->args.data(), sizeof plan);
    return bool{plan.rehearses};
  };
  EXPECT_TRUE(rehearses(cores("self_attn.attention").at(0)));
  EXPECT_FALSE(rehearses(cores("mlp.gate").at(0)));
  EXPECT_FALSE(rehearses(cores("mlp.experts.norm").at(0)));
}

TEST_F(SetApart, ARouterFromASharedExpertWhoseLastProductFillsTheWait) {
  EXPECT_FALSE(share_a_core("mlp.gate", "mlp.shared_expert.gate_proj+up_proj"));
  EXPECT_FALSE(share_a_core("mlp.gate", "mlp.shared_expert_gate"));
  EXPECT_EQ(turn_of("mlp.shared_expert.down_proj"), turn_of("mlp.experts.gate_up") + 1);
}

TEST_F(SetApart, TheExpertsOfSeveralRowsFromTheCoreThatGatesTheSharedOne) {
  program_ = compile_shape("qwen3.6-35b-a3b", "h100", {.shape = {.rows = 8}});
  EXPECT_FALSE(share_a_core("mlp.experts.gate_up", "mlp.shared_expert_gate.multiply"));
  EXPECT_FALSE(share_a_core("mlp.experts.norm", "mlp.gate"));
  EXPECT_FALSE(share_a_core("mlp.experts.norm", "mlp.shared_expert.gate_proj+up_proj"));
}

}  // namespace
}  // namespace vdcores::testing
