// Compiles the real kernels. It needs NVRTC, and no GPU.
#include <gmock/gmock.h>

#include "engine/runner/kernels.h"
#include "ops/backends/backends.h"
#include "ops/formats/round_weights.h"

namespace vdcores::gpu {
namespace {

class Kernels : public ::testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    try {
      compiler_.emplace(Nvrtc::find(), KernelCompiler::Target{machine_.architecture}, all_handlers());
    } catch (const InputError& error) {
      GTEST_SKIP() << error.what();
    }
  }

  KernelUsage compile(const ProgramKey& key, const char* quantization, const char* shape = "llama-3.1-8b") {
    ModelSource source = open_model(shape);
    source.config.layers = 2;
    const auto model = served_model(source, {.quantization = quantization}, true);
    const ProgramFacts facts{model, {*model, 2048, 256}, machine_, {}, {.pages = 2}, source.config.vocab, 1};
    const CompiledCode code = compiler_->begin(compiler_->source_of(kernel_of_step(facts, key))).get();
    EXPECT_THAT(code.image, ::testing::StartsWith("\177ELF"));
    return KernelUsage::of(code);
  }

  const Machine machine_ = Machine::named(GetParam());
  std::optional<KernelCompiler> compiler_;
};

TEST_P(Kernels, DecodingDoesNotSpill) {
  for (const auto& [rows, quantization] : {std::pair{1, "none"}, {1, "packed12"}, {8, "packed12"}}) {
    const KernelUsage usage = compile({Stage::kWhole, {rows, AttentionMode::kDecode, true}}, quantization);
    EXPECT_GT(usage.registers, 100);
    EXPECT_EQ(usage.spill_bytes, 0) << rows << " " << quantization;
    EXPECT_EQ(usage.stack_bytes, 0) << rows << " " << quantization;
  }
}

TEST_P(Kernels, PrefillCompilesAndDoesNotWaitForEachProduct) {
  EXPECT_FALSE(compile({Stage::kLayers, {256, AttentionMode::kCausal}}, "packed12").serializes_wgmma);
  if (machine_.architecture != 90) return;
  // Only this size has tiles that take their addend. The release checks look at every kernel.
  for (const char* quantization : {"none", "packed12"})
    EXPECT_FALSE(compile({Stage::kLayers, {2048, AttentionMode::kCausal}}, quantization).serializes_wgmma);
  EXPECT_FALSE(compile({Stage::kWhole, {128, AttentionMode::kDecode}}, "packed12").serializes_wgmma);
}

INSTANTIATE_TEST_SUITE_P(For, Kernels, ::testing::Values("a100", "rtx-4090", "h100", "b200", "rtx-5090"));

class AnyKernel : public Kernels {};

TEST_P(AnyKernel, EveryHandlerIsDeviceCode) {
  const Handlers handlers = all_handlers();
  std::string source =
      compiler_->source_of(KernelSpec{{handlers.names.begin(), handlers.names.end()}, true, true});
  // The templates are instantiated, and no code is made of them.
  source.insert(source.find("vdcores::gpu::run_block"), "if (false) ");
  EXPECT_NO_THROW(compiler_->begin(source).get());
  for (const JobSpec& job : rounding_jobs())
    EXPECT_NO_THROW(compiler_->begin(KernelCompiler::source_of(job)).get());
}

// Alone, which is quick. The release checks have whole models.
TEST_P(AnyKernel, ExpertsAndRecurrentLayersDoNotSpillInDecoding) {
  const KernelSpec spec{{"delta_rule", "expert_linear<8,mxfp4>", "expert_linear<1,fp8>"}};
  const KernelUsage usage = KernelUsage::of(compiler_->begin(compiler_->source_of(spec)).get());
  EXPECT_EQ(std::pair(usage.spill_bytes, usage.stack_bytes), std::pair(0, 0));
}

// They leave the memory core the fewest registers.
TEST_P(AnyKernel, DecodingWithWideProductsDoesNotSpill) {
  const KernelUsage usage = compile({Stage::kWhole, {32, AttentionMode::kDecode, true}}, "packed12");
  EXPECT_EQ(std::pair(usage.spill_bytes, usage.stack_bytes), std::pair(0, 0));
}

// Only Hopper holds weights in registers, and fp8 has the most work beside them.
TEST_P(AnyKernel, DecodingInFp8DoesNotSpill) {
  const KernelUsage usage = compile({Stage::kWhole, {8, AttentionMode::kDecode, true}}, "fp8");
  EXPECT_EQ(std::pair(usage.spill_bytes, usage.stack_bytes), std::pair(0, 0));
}

TEST_P(AnyKernel, ACardNewerThanTheCompilerGetsPtx) {
  KernelCompiler newer(Nvrtc::find(), {990}, {});
  EXPECT_THAT(newer.begin("#include \"runtime/cuda/roof.cuh\"").get().image,
              ::testing::HasSubstr(".entry plain_read"));
}

INSTANTIATE_TEST_SUITE_P(For, AnyKernel, ::testing::Values("h100"));

class KernelWithFewestRegisters : public Kernels {};

// The last layer is a full one, so both sizes of head are there.
TEST_P(KernelWithFewestRegisters, DecodingWithLargeHeadsDoesNotSpill) {
  const KernelUsage usage =
      compile({Stage::kWhole, {16, AttentionMode::kDecode, true}}, "fp8", "gemma-4-31b");
  EXPECT_EQ(std::pair(usage.spill_bytes, usage.stack_bytes), std::pair(0, 0));
}

TEST_P(KernelWithFewestRegisters, DecodingWithAdaptersDoesNotSpill) {
  const KernelUsage usage = compile({Stage::kWhole, {8, AttentionMode::kDecode, true, 1}}, "none");
  EXPECT_EQ(std::pair(usage.spill_bytes, usage.stack_bytes), std::pair(0, 0));
}

INSTANTIATE_TEST_SUITE_P(For, KernelWithFewestRegisters, ::testing::Values("a100"));

class KernelWithMostSums : public Kernels {};

TEST_P(KernelWithMostSums, SixteenRowsInMxFp4DoNotSpill) {
  const KernelUsage usage = compile({Stage::kWhole, {16, AttentionMode::kDecode, true}}, "mxfp4");
  EXPECT_EQ(std::pair(usage.spill_bytes, usage.stack_bytes), std::pair(0, 0));
}

INSTANTIATE_TEST_SUITE_P(For, KernelWithMostSums, ::testing::Values("rtx-5090"));

class KernelOfAConsumersCard : public Kernels {};

// AWQ and GPTQ files are what such cards mostly run.
TEST_P(KernelOfAConsumersCard, DecodingInInt4DoesNotSpill) {
  const KernelUsage usage = compile({Stage::kWhole, {8, AttentionMode::kDecode, true}}, "int4");
  EXPECT_EQ(std::pair(usage.spill_bytes, usage.stack_bytes), std::pair(0, 0));
}

INSTANTIATE_TEST_SUITE_P(For, KernelOfAConsumersCard, ::testing::Values("rtx-3090"));

TEST(KernelUsage, IsReadOffTheAssemblersReport) {
  const KernelUsage usage = KernelUsage::of(
      {.log = "(C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized due to ...\n"
              "ptxas . 88 bytes stack frame, 172 bytes spill stores, 146 bytes spill loads\n"
              "ptxas info : Used 168 registers, used 2 barriers"});
  EXPECT_EQ(std::tuple(usage.registers, usage.stack_bytes, usage.spill_bytes, usage.serializes_wgmma),
            std::tuple(168, 88, 172, true));
}

}  // namespace
}  // namespace vdcores::gpu
