#include <fmt/format.h>
#include <gmock/gmock.h>

#include <chrono>
#include <cmath>
#include <fstream>

#include "lora/peft_folder.h"
#include "ops/backends/backends.h"
#include "support/engines.h"
#include "support/plain_model.h"
#include "vdcores/error.h"

namespace vdcores::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

constexpr auto kUp = "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight";

class AdapterRefusals : public ::testing::Test {
 protected:
  /// Why the adapter cannot be loaded or used. The engine must go on.
  std::string refusal_of(const std::string& folder, const std::function<void()>& after_loading = [] {}) {
    const std::string name = std::to_string(++adapters_);
    try {
      engine_.load_adapter(name, folder);
      after_loading();
      engine_.logits({{1, 2}}, 1, {name});
    } catch (const InputError& error) {
      EXPECT_EQ(engine_.logits({{1, 2}}, 1), base_logits_);
      return error.what();
    }
    return "";
  }

  ModelSource model_ = tiny_model({});
  Engine engine_ = engine_on(open_cpu(2), model_, {.max_loras = 1, .max_lora_rank = 20});
  std::vector<std::vector<float>> base_logits_ = engine_.logits({{1, 2}}, 1);
  PeftFolder folder_{model_.config, 8};
  int adapters_ = 0;
};

TEST_F(AdapterRefusals, SettingsThatAreNotPlainLora) {
  for (const auto& [key, value] : std::map<std::string, std::string>{{"peft_type", R"("IA3")"},
                                                                     {"use_dora", "true"},
                                                                     {"modules_to_save", R"(["lm_head"])"},
                                                                     {"bias", R"("all")"},
                                                                     {"lora_bias", "true"},
                                                                     {"layer_replication", "[[0, 1]]"},
                                                                     {"alora_invocation_tokens", "[5]"},
                                                                     {"trainable_token_indices", "[5]"},
                                                                     {"init_lora_weights", R"("pissa")"},
                                                                     {"rank_pattern", R"({"(": 4})"},
                                                                     {"alpha_pattern", R"({"v_proj\\Z": 4})"},
                                                                     {"lora_alpha", "NaN"},
                                                                     {"task_type", R"("SEQ_CLS")"},
                                                                     {"target_modules", R"("(?<!x)q_proj")"},
                                                                     {"r", "257"}}) {
    folder_.write_config(fmt::format(R"("{}": {})", key, value));
    EXPECT_THAT(refusal_of(folder_.path()), HasSubstr("adapter_config.json: " + key));
  }
}

TEST_F(AdapterRefusals, NotThoseThatAreOff) {
  folder_.write_config(R"("use_dora": false, "modules_to_save": [], "bias": "none", "rank_pattern": {},
                          "layer_replication": null, "init_lora_weights": true, "lora_dropout": 0.1)");
  EXPECT_EQ(refusal_of(folder_.path()), "");
}

TEST_F(AdapterRefusals, TensorsThatPeftWouldSkip) {
  const auto refusal_with = [&](const std::string& settings) {
    folder_.write_config(settings);
    return refusal_of(folder_.path());
  };
  const std::string six = R"("q_proj", "k_proj", "self_attn.v_proj", "o_proj", "gate_proj", "down_proj")";
  const auto targets = [&](const char* more) {
    return fmt::format(R"("target_modules": [{}, {}])", six, more);
  };
  EXPECT_EQ(refusal_with(targets(R"("model.layers.0.mlp.up_proj", "1.mlp.up_proj")")), "");
  EXPECT_EQ(refusal_with(R"("target_modules": "all-linear", "exclude_modules": ["lm_head"])"), "");
  EXPECT_THAT(refusal_with(targets(R"("0.mlp.up_proj", "p_proj")")),
              HasSubstr("model.layers.1.mlp.up_proj, but target_modules"));
  EXPECT_THAT(refusal_with(R"("exclude_modules": ["1.self_attn.k_proj"])"),
              HasSubstr("model.layers.1.self_attn.k_proj, but exclude_modules"));
  EXPECT_EQ(refusal_with(R"("target_modules": "model.*_proj", "exclude_modules": "up_proj")"), "");
  EXPECT_THAT(refusal_with(R"("target_modules": ".*self_attn.*")"), HasSubstr("_proj, but target_modules"));
  EXPECT_EQ(refusal_with(R"js("target_modules": "^(?!.*visual).*?(?:\\bmlp|attn)\\.\\w{1,}_(proj)")js"), "");
  EXPECT_THAT(refusal_with(R"("target_modules": "(.*)*x")"), HasSubstr("_proj, but target_modules"));
  EXPECT_THAT(refusal_with(R"("target_modules": "^(?!.*mlp).*")"),
              HasSubstr("mlp.down_proj, but target_modules"));
  EXPECT_THAT(refusal_with(R"("target_modules": null)"), HasSubstr("_proj, but target_modules"));
  EXPECT_THAT(refusal_with(R"("exclude_modules": ".*1.mlp.up.*")"),
              HasSubstr("model.layers.1.mlp.up_proj, but exclude_modules"));
  const std::string all = targets(R"("up_proj")");
  for (const std::string layers : {"[]", "[1, 0]"})
    EXPECT_EQ(refusal_with(all + R"(, "layers_to_transform": )" + layers), "");
  const std::string both = all + R"(, "layers_to_transform": [0, 1], "layers_pattern": )";
  EXPECT_EQ(refusal_with(both + R"(["h", "layers"])"), "");
  EXPECT_THAT(refusal_with(both + R"("blocks")"), HasSubstr("but layers_pattern"));
  for (const std::string layers : {"0", "[0, 10]"})
    EXPECT_THAT(refusal_with(all + R"(, "layers_to_transform": )" + layers),
                AllOf(HasSubstr("model.layers.1."), HasSubstr("but layers_to_transform")));
}

TEST_F(AdapterRefusals, AnotherBaseModel) {
  EXPECT_THAT(refusal_of(PeftFolder(tiny_model({.inner = 128}).config, 8).path()),
              AllOf(HasSubstr("layers.0.mlp.down_proj.lora_A"), HasSubstr("128")));
  EXPECT_THAT(refusal_of(PeftFolder(tiny_model({.layers = 3}).config, 8).path()), HasSubstr("layers.2."));
}

TEST_F(AdapterRefusals, AShallowerBaseModel) {
  const PeftFolder shallow(tiny_model({.layers = 1}).config, 8);
  const auto refusal_with = [&](const std::string& more) {
    shallow.write_config(R"("target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj",
                                               "down_proj"])" +
                         more);
    return refusal_of(shallow.path());
  };
  for (const char* more : {"", R"(, "target_modules": "All-Linear")", R"(, "target_modules": ".*_proj")"})
    EXPECT_THAT(refusal_with(more), HasSubstr("targets layer 1, but its tensors end at layer 0"));
  EXPECT_EQ(refusal_with(R"(, "target_modules": ".*layers.0.*")"), "");
  EXPECT_EQ(refusal_with(R"(, "layers_to_transform": [0])"), "");
  EXPECT_EQ(refusal_with(R"(, "init_lora_weights": "eva")"), "");
  EXPECT_EQ(refusal_with(R"(, "exclude_modules": ".*layers.1.*")"), "");
}

TEST_F(AdapterRefusals, NotAPrunedModule) {
  const PeftFolder pruned(
      model_.config, R"("target_modules": ["q_proj", "v_proj"])",
      [](const std::string& name) { return PeftFolder::Module{name.ends_with("q_proj") ? 8 : 0}; });
  EXPECT_EQ(refusal_of(pruned.path()), "");
}

TEST_F(AdapterRefusals, ARankAboveTheLimit) {
  EXPECT_EQ(engine_.info().max_lora_rank, 20);
  EXPECT_EQ(refusal_of(PeftFolder(model_.config, 20).path()), "");
  EXPECT_THAT(refusal_of(PeftFolder(model_.config, 21).path()),
              HasSubstr("rank 21, but max_lora_rank is 20"));
}

TEST_F(AdapterRefusals, MissingAndSpareTensors) {
  auto entry = folder_.tensors().extract(kUp);
  folder_.write_tensors();
  EXPECT_THAT(refusal_of(folder_.path()), HasSubstr(std::string("has no tensor ") + kUp));

  folder_.tensors()["base_model.model.lm_head.lora_B.weight"] = folder_.tensors()[kUp] = entry.mapped();
  folder_.write_tensors();
  EXPECT_THAT(refusal_of(folder_.path()), HasSubstr("lm_head.lora_B"));

  folder_.tensors().clear();
  folder_.write_tensors();
  EXPECT_THAT(refusal_of(folder_.path()), HasSubstr("has no tensors"));
  EXPECT_THAT(refusal_of(folder_.path() + "/absent"), HasSubstr("has no adapter_config.json"));
}

TEST_F(AdapterRefusals, AValueThatWouldSpoilOtherRows) {
  folder_.tensors()[kUp].values[3] = bf16(NAN);
  folder_.write_tensors();
  EXPECT_THAT(refusal_of(folder_.path()), AllOf(HasSubstr(kUp), HasSubstr("not finite")));
  EXPECT_EQ(refusal_of(PeftFolder(model_.config, 8).path()), "");
}

TEST_F(AdapterRefusals, AFileThatWasCutAfterLoading) {
  const std::filesystem::path file = folder_.path() + "/adapter_model.safetensors";
  std::filesystem::last_write_time(file, std::filesystem::last_write_time(file) - std::chrono::hours(1));
  EXPECT_THAT(refusal_of(folder_.path(), [&] { std::filesystem::resize_file(file, 0); }),
              HasSubstr("has changed"));
}

TEST_F(AdapterRefusals, AFileThatWasMovedAndThenRewritten) {
  const std::filesystem::path file = folder_.path() + "/adapter_model.safetensors",
                              moved = folder_.path() + "/old";
  std::filesystem::last_write_time(file, std::filesystem::last_write_time(file) - std::chrono::hours(1));
  const auto rewrite = [&] {
    std::filesystem::rename(file, moved);
    std::fstream(moved).seekp(-1, std::ios::end).put(0);
  };
  EXPECT_THAT(refusal_of(folder_.path(), rewrite), HasSubstr("has changed"));
}

TEST_F(AdapterRefusals, NotAFileWhoseNameAnotherTook) {
  engine_.load_adapter("before", folder_.path());
  engine_.load_adapter("after", folder_.path());
  const auto expected = engine_.logits({{1, 2}}, 1, {"before"});
  std::filesystem::rename(PeftFolder(model_.config, 8).path() + "/adapter_model.safetensors",
                          folder_.path() + "/adapter_model.safetensors");
  EXPECT_EQ(engine_.logits({{1, 2}}, 1, {"after"}), expected);
}

TEST_F(AdapterRefusals, NotAFolderThatWasDeletedAfterLoading) {
  EXPECT_EQ(refusal_of(folder_.path(), [&] { std::filesystem::remove_all(folder_.path()); }), "");
}

TEST_F(AdapterRefusals, APathNextToTheAdapterPointsToIt) {
  const std::filesystem::path outer = folder_.path(), inner = outer / "sql";
  EXPECT_THAT(refusal_of(outer / "adapter_model.safetensors"),
              ::testing::EndsWith("such as " + outer.string()));
  std::filesystem::create_directory(inner);
  std::filesystem::rename(outer / "adapter_config.json", inner / "adapter_config.json");
  EXPECT_THAT(refusal_of(outer), ::testing::EndsWith("such as " + inner.string()));
}

}  // namespace
}  // namespace vdcores::testing
