// Compiles the real kernels. It needs NVRTC, and no GPU.
#include <gmock/gmock.h>

#include "engine/runner/kernels.h"
#include "ops/backends/backends.h"
#include "ops/formats/round_weights.h"

namespace vdcores::gpu {
namespace {

struct Card {
  const char* machine;

  friend void PrintTo(const Card& card, std::ostream* out) { *out << card.machine; }
};

template <class Case>
class OnAMachine : public ::testing::TestWithParam<Case> {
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

  const Machine machine_ = Machine::named(this->GetParam().machine);
  std::optional<KernelCompiler> compiler_;
};

class Kernels : public OnAMachine<Card> {};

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

constexpr Card kCards[] = {{"a100"}, {"rtx-4090"}, {"h100"}, {"b200"}, {"rtx-5090"}};
INSTANTIATE_TEST_SUITE_P(For, Kernels, ::testing::ValuesIn(kCards));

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

TEST_P(AnyKernel, ACardNewerThanTheCompilerGetsPtx) {
  KernelCompiler newer(Nvrtc::find(), {990}, {});
  EXPECT_THAT(newer.begin("#include \"runtime/cuda/roof.cuh\"").get().image,
              ::testing::HasSubstr(".entry plain_read"));
}

INSTANTIATE_TEST_SUITE_P(For, AnyKernel, ::testing::Values(Card{"h100"}));

struct Decoding {
  const char *machine, *quantization;
  int rows, lora_depth = 0;
  const char* shape = "llama-3.1-8b";

  friend void PrintTo(const Decoding& one, std::ostream* out) {
    *out << one.shape << " in " << one.quantization << " at batch " << one.rows << " on " << one.machine;
  }
};

class TightKernel : public OnAMachine<Decoding> {};

TEST_P(TightKernel, DoesNotSpill) {
  const auto& [machine, quantization, rows, lora_depth, shape] = GetParam();
  const KernelUsage usage =
      compile({Stage::kWhole, {rows, AttentionMode::kDecode, true, lora_depth}}, quantization, shape);
  EXPECT_EQ(std::pair(usage.spill_bytes, usage.stack_bytes), std::pair(0, 0));
}

constexpr Decoding kTightKernels[] = {
    {"h100", "packed12", 32},               // wide products leave the memory core the fewest registers
    {"h100", "fp8", 8},                     // it has the most work beside weights that are held in registers
    {"a100", "fp8", 16, 0, "gemma-4-31b"},  // both sizes of head, on the card with the fewest registers
    {"a100", "none", 8, 1},
    {"rtx-5090", "mxfp4", 16},  // the most sums
    {"rtx-3090", "int4", 8},    // AWQ and GPTQ files are what such cards mostly run
};
INSTANTIATE_TEST_SUITE_P(For, TightKernel, ::testing::ValuesIn(kTightKernels));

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
