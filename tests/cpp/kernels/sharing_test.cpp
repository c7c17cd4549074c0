// Which kernels a model needs. Nothing is compiled.
#include <gtest/gtest.h>

#include "engine/runner/kernels.h"

namespace vdcores {
namespace {

TEST(KernelOfStep, IsThatOfItsProgramAndOfItsTwinForLongContexts) {
  ModelSource source = open_model("llama-3.2-1b");
  source.config.layers = 2;
  const auto model = served_model(source, {}, true);
  const Machine machine = Machine::named("h100");
  const ProgramFacts facts{model, {*model, 256, 8}, machine, {}, {.pages = 2}, source.config.vocab};
  for (ProgramKey key : {ProgramKey{Stage::kWhole, {1, AttentionMode::kDecode}},
                         ProgramKey{Stage::kWhole, {8, AttentionMode::kDecode}},
                         ProgramKey{Stage::kLayers, {64, AttentionMode::kCausal}}}) {
    const Program program = compile_step(facts, key).program;
    const KernelSpec loaded = KernelSpec::of(program.nodes, machine, program.spare_handlers);
    EXPECT_EQ(kernel_of_step(facts, key).handlers, loaded.handlers);
    key.shape.splits = true;
    EXPECT_EQ(kernel_of_step(facts, key).handlers, loaded.handlers);
  }
}

}  // namespace
}  // namespace vdcores
