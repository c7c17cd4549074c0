// Which drafts an engine takes, and what it says of the others.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "engine/runner/speculator.h"
#include "engine/speculation/methods.h"
#include "speculation/draft_folder.h"
#include "support/devices.h"
#include "support/engines.h"
#include "support/small_graphs.h"

namespace vdcores::testing {
namespace {

class Fit : public ::testing::Test {
 protected:
  [[nodiscard]] auto opening(const DraftFolder& folder, const std::string& method = "",
                             int drafts = 0) const {
    return [=, this, path = folder.path()] {
      engine_on(open(Device::kCpu), tiny_model(shape_), {.speculative_config = {method, path, drafts}});
    };
  }

  TinyShape shape_{.vocab = 48};
};

TEST_F(Fit, NeedsTheModelsVocabularyAndWidth) {
  EXPECT_THAT(opening(DraftFolder::model({.vocab = 40})),
              refuses("its vocab_size is 40, and the model's is 48"));
  EXPECT_THAT(opening(DraftFolder::eagle3({.vocab = 42})),
              refuses("its vocab_size is 42, and the model's is 48"));
  EXPECT_THAT(opening(DraftFolder::dflash({.hidden = 32, .vocab = 48})),
              refuses("its hidden_size is 32, and the model's is 64"));
}

TEST_F(Fit, NeedsTheLayersThatADraftReads) {
  const DraftFolder eagle = DraftFolder::eagle3(shape_), dflash = DraftFolder::dflash(shape_);
  eagle.set("eagle_aux_hidden_state_layer_ids", {0, 3});
  EXPECT_THAT(opening(eagle), refuses("the model has 2 layers"));
  eagle.set("eagle_aux_hidden_state_layer_ids", {0, 1, 2});
  EXPECT_THAT(opening(eagle), refuses("fc.weight"));
  dflash.set("num_target_layers", 36);
  EXPECT_THAT(opening(dflash), refuses("its num_target_layers is 36, and the model's is 2"));
}

TEST(ADraftThatIsNotThere, IsNamedAsSuch) {
  const EngineOptions options{.speculative_config = {.method = "eagle3", .model = "no/such/folder"}};
  EXPECT_THAT([&] { open_draft_method(open_model("smollm2-135m"), options, false); },
              refuses("is neither a folder nor a shape"));
}

TEST_F(Fit, NeedsTheMethodAndTheLengthThatTheFilesAreFor) {
  EXPECT_THAT(opening(DraftFolder::eagle3(shape_), "draft_model"), refuses("is for eagle3"));
  EXPECT_THAT(opening(DraftFolder::model(shape_), "dflash"), refuses("is for draft_model"));
  EXPECT_THAT(opening(DraftFolder::dflash(shape_), "", 4), refuses("allows only 3"));
  const DraftFolder other = DraftFolder::eagle3(shape_);
  other.set("speculators_model_type", "medusa");
  EXPECT_THAT(opening(other), refuses("not 'medusa'"));
}

TEST_F(Fit, KnowsEagle3ByItsClassToo) {
  const DraftFolder folder = DraftFolder::model(shape_);
  folder.set("architectures", {"LlamaForCausalLMEagle3"});
  EXPECT_THAT(opening(folder, "draft_model"), refuses("is for eagle3"));
}

TEST_F(Fit, NeedsDflashWithoutWindows) {
  const DraftFolder folder = DraftFolder::dflash(shape_);
  folder.set("use_swa", true);
  EXPECT_THAT(opening(folder), refuses("use_swa is true, but a dflash draft with sliding windows"));
}

TEST_F(Fit, NeedsAHeadWhoseTokensExist) {
  const DraftFolder folder = DraftFolder::eagle3(shape_);
  folder.set("vocab_size", shape_.vocab = 40);
  EXPECT_THAT(opening(folder), refuses("element 27 of d2t"));
}

// One layer that takes twice the width, a product of three hidden states, and a head of 32,000 rows.
TEST(DraftShapes, HaveThePublishedSizes) {
  for (const auto& [name, inner] : {std::pair{"llama-3.1-8b", 14336}, {"qwen3-8b", 12288}}) {
    const ModelSource target = open_model(name);
    const EngineOptions options{.quantization = "none",
                                .speculative_config = {.model = fmt::format("{}-eagle3", name)}};
    const auto method = open_draft_method(target, options, true);
    const int64_t link = int64_t{4096} * (2 * 6144 + 4096 + 3 * inner + 32000), start = 4096 * 3 * 4096;
    const int64_t bytes = bytes_of_drafting(*served_model(target, options, true, method.get()), *method, 3);
    EXPECT_NEAR(bytes, 2 * (3 * link + start), 1e5) << name;  // but for the norms' gains
  }
}

// Too low an estimate would let drafts slow a quantized model down.
TEST(StepCosts, OfEightRowsAreNearThoseMeasuredOnAnH100) {
  for (const auto& [name, format, measured] : {std::tuple{"llama-3.1-8b", "none", 1.04},
                                               {"llama-3.1-8b", "packed12", 1.06},
                                               {"llama-3.1-8b", "fp8", 1.14},
                                               {"llama-3.1-8b", "int4", 1.34},
                                               {"llama-3.2-1b", "packed12", 1.27}}) {
    const ModelSource target = open_model(name);
    const EngineOptions options{.quantization = format};
    const auto method = open_draft_method(target, options, true);
    RunnerLimits limits{.max_rows = 8, .max_sequences = 1};
    choose_speculation_limits(*served_model(target, options, true, method.get()), *method, {}, true, limits);
    EXPECT_NEAR(limits.costs.of_rows.at(8) - 1, measured - 1, 0.4 * (measured - 1)) << name << ' ' << format;
  }
}

}  // namespace
}  // namespace vdcores::testing
