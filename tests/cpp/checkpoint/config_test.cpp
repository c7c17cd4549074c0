#include "checkpoint/config.h"

#include <cmath>
#include <map>

#include "checkpoint/model_folder.h"
#include "models/families/families.h"
#include "models/served_model.h"

namespace vdcores {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::vector<int> windows_of(const ModelConfig& config) {
  std::vector<int> windows;
  for (const SequenceState& state : ServedModel(config).states) windows.push_back(state.window);
  return windows;
}

class Config : public ModelFolderTest {
 protected:
  ModelConfig read(const std::string& changes) const {
    write("config.json", tiny_config(changes));
    return read_config(folder_);
  }
  std::string refusal() const {
    return refusal_of([&] { graph_of(read_config(folder_)); });
  }
};

TEST_F(Config, NullMeansAbsent) {
  const ModelConfig config = read(R"("head_dim": null, "num_key_value_heads": null, "rope_scaling": null,
      "torch_dtype": null, "quantization_config": null, "tie_word_embeddings": null, "eos_token_id": null)");
  EXPECT_EQ(config.head_dim, 16);
  EXPECT_EQ(config.kv_heads, 4);
  EXPECT_EQ(config.eps, 1e-6F);
  EXPECT_FALSE(config.tied_embeddings);
  EXPECT_THAT(config.eos_token_ids, ElementsAre());
  for (const std::string type : {R"("model_type": "gpt_oss")", R"("model_type": "ministral3")"})
    EXPECT_EQ(read(type + R"(, "rope_parameters": null)").rope_frequencies, read(type).rope_frequencies);
}

TEST_F(Config, AModelThatSeesReadsItsTextAsTransformersDoes) {
  const auto nest = [&](const std::string& type, const std::string& text) {
    write("config.json", R"({"model_type": ")" + type + R"(", "text_config": )" + tiny_config(text) + "}");
  };
  nest("mistral3", R"("model_type": "mistral")");
  EXPECT_TRUE(read_config(folder_).tied_embeddings);
  nest("mistral3", R"("model_type": "mistral", "num_hidden_layers": 1, "layer_types": ["full_attention"])");
  EXPECT_THAT(refusal(), HasSubstr("this family gives every layer the window"));
  nest("gemma3", R"("model_type": "gemma3_text", "final_logit_softcapping": 5)");
  EXPECT_THAT(refusal(), HasSubstr("text_config.final_logit_softcapping is 5"));
}

TEST_F(Config, StatedHeadSizeWinsAndQwen3HasItsOwnDefault) {
  EXPECT_EQ(read(R"("head_dim": 32)").rope_frequencies.size(), 16U);
  EXPECT_EQ(read(R"("model_type": "qwen3")").head_dim, 128);
}

TEST_F(Config, EndTokensComeFromBothFiles) {
  EXPECT_THAT(read(R"("eos_token_id": 7)").eos_token_ids, ElementsAre(7));
  write("generation_config.json", R"({"eos_token_id": [9, 7, 300]})");
  EXPECT_THAT(read(R"("eos_token_id": [7, 8])").eos_token_ids, ElementsAre(7, 8, 9));
}

TEST_F(Config, BiasesAreTheFamilys) {
  const auto biases_of = [&](const std::string& changes) {
    const WeightSpecs weights = graph_of(read(changes)).weights();
    const auto has = [&](const std::string& module) {
      return weights.contains("model.layers.0." + module + ".bias");
    };
    return std::vector{has("self_attn.k_proj"), has("self_attn.o_proj"), has("mlp.up_proj")};
  };
  const auto biases = [&](const std::string& family) {
    return biases_of(R"("attention_bias": true, "mlp_bias": true, "model_type": ")" + family + '"');
  };
  EXPECT_THAT(biases("llama"), ElementsAre(true, true, true));
  EXPECT_THAT(biases("qwen3"), ElementsAre(true, true, false));
  EXPECT_THAT(biases("qwen2"), ElementsAre(true, false, false));
  EXPECT_THAT(biases("mistral"), ElementsAre(false, false, false));
  EXPECT_THAT(biases_of(R"("model_type": "qwen2")"), ElementsAre(true, false, false));
  EXPECT_THAT(biases_of(""), ElementsAre(false, false, false));
}

TEST_F(Config, WindowsLieWhereTransformersPutsThem) {
  const std::string mistral = R"("model_type": "mistral")";
  const std::string qwen = R"("model_type": "qwen2", "sliding_window": 8)";
  const std::string enabled = qwen + R"(, "use_sliding_window": true)";
  const std::string types =
      R"(, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"])";
  const std::vector<std::pair<std::string, std::vector<int>>> cases = {
      {R"("sliding_window": 8)", {0, 0, 0}},
      {mistral, {4096, 4096, 4096}},
      {mistral + R"(, "sliding_window": null)", {0, 0, 0}},
      {mistral + R"(, "sliding_window": 8)", {8, 8, 8}},
      {mistral + R"(, "sliding_window": 8)" + types, {8, 0, 8}},
      {qwen + R"(, "max_window_layers": 1)", {0, 0, 0}},
      {enabled, {0, 0, 0}},
      {enabled + R"(, "max_window_layers": 1)", {0, 8, 8}},
      {enabled + R"(, "max_window_layers": 0, "model_type": "qwen3")", {8, 8, 8}},
      {enabled + types, {8, 0, 8}},
  };
  for (const auto& [changes, windows] : cases) EXPECT_EQ(windows_of(read(changes)), windows) << changes;
}

// The expected values are `inv_freq` and `attention_scaling` of transformers' LlamaRotaryEmbedding.
TEST_F(Config, RopeMatchesTransformersInEitherSpelling) {
  struct Case {
    std::string parameters;
    std::vector<float> frequencies;
    float scale;
    int max_positions;
  };
  // clang-format off
  const std::vector<Case> cases = {
      {R"("rope_type": "default")",
       {1, .344848841, .118920714, .0410096683, .0141421361, .00487689860, .00168179278, .000579964253}, 1, 1024},
      {R"("type": "linear", "factor": 4)",
       {.25, .0862122104, .0297301784, .0102524171, .00353553402, .00121922465, .000420448196, .000144991063}, 1, 4096},
      {R"("rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
          "original_max_position_embeddings": 256)",
       {1, .344848841, .118920714, .0131507572, .00176776701, .000609612325, .000210224098, .0000724955316}, 1, 1024},
      {R"("rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 256)",
       {1, .280189663, .0743254423, .0179417301, .00353553402, .00121922465, .000420448196, .000144991063},
       1.138629436, 1024},
      {R"("rope_type": "yarn", "factor": 4, "truncate": false, "beta_fast": 16, "beta_slow": 2, "mscale": 1,
          "mscale_all_dim": 0.5)",
       {1, .344848841, .118920714, .0280978940, .00425907318, .00121922465, .000420448196, .000144991063},
       1.064821625, 4096},
      {R"("rope_type": "yarn", "factor": null, "attention_factor": 1.5, "original_max_position_embeddings": 512)",
       {1, .310363978, .0951365680, .0287067667, .00848528184, .00243844930, .000840896391, .000289982127}, 1.5, 1024},
  };
  // clang-format on
  for (const Case& c : cases) {
    for (const char* spelling :
         {R"("rope_theta": 5000, "rope_scaling": {)", R"("rope_parameters": {"rope_theta": 5000, )"}) {
      SCOPED_TRACE(spelling + c.parameters);
      const ModelConfig config = read(spelling + c.parameters + "}");
      EXPECT_THAT(config.rope_frequencies, testing::Pointwise(testing::FloatEq(), c.frequencies));
      EXPECT_FLOAT_EQ(config.rope_scale, c.scale);
      EXPECT_EQ(config.max_positions, c.max_positions);
    }
  }
}

/// Llama's layers under another name, for the settings that only some families take.
void register_as(const std::string& type, const std::string& defaults,
                 const std::string& multimodal_type = "") {
  graph::register_family({type, defaults, graph::llama().logits, multimodal_type});
}

TEST_F(Config, ACheckpointThatSeesIsReadThroughItsText) {
  register_as("zz_text", R"({"head_dim": 32})", "zz_seeing");
  const auto write_with = [&](const std::string& text) {
    write("config.json", R"({"model_type": "zz_seeing", "architectures": ["SeeingForConditionalGeneration"],
        "hidden_size": 5, "eos_token_id": 7, "tie_word_embeddings": true, "text_config": )" +
                             text + "}");
  };
  write_with(tiny_config(R"("model_type": "zz_text", "eos_token_id": 8)"));
  const ModelConfig config = read_config(folder_);
  EXPECT_EQ(config.hidden, 64);
  EXPECT_EQ(config.head_dim, 32);
  EXPECT_TRUE(config.tied_embeddings);
  EXPECT_THAT(config.eos_token_ids, ElementsAre(7, 8));

  write_with(tiny_config());
  EXPECT_THAT(refusal(),
              HasSubstr(R"(text_config.model_type is "llama", but the supported types are zz_text)"));
  write_with("null");
  EXPECT_THAT(refusal(), HasSubstr("text_config is null, but it must be an object"));
}

TEST_F(Config, APartOfAHeadTurnsAsASmallerHeadWould) {
  register_as("zz_partial", R"({"partial_rotary_factor": 0.25})");
  const std::string family = R"("model_type": "zz_partial", "head_dim": 64)";
  EXPECT_EQ(read(family).rope_frequencies, read(R"("head_dim": 16)").rope_frequencies);
  EXPECT_EQ(read(family + R"(, "rope_parameters": {"partial_rotary_factor": 0.5})").rope_frequencies,
            read(R"("head_dim": 32)").rope_frequencies);
}

TEST_F(Config, LayersHaveTheirOwnHeadsAndRope) {
  register_as("zz_layered", R"({"per_layer_config": null, "rope_parameters": {"sliding_attention": {}}})");
  const std::string family = R"("model_type": "zz_layered", )";
  const ModelConfig config =
      read(family + R"("per_layer_config": {"02": {"head_dim": 32, "num_key_value_heads": 1}},
      "rope_parameters": {"sliding_attention": {"rope_theta": 100},
      "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 500}})");
  EXPECT_EQ(config.of_layer(0, true).rope_frequencies, read(R"("rope_theta": 100)").rope_frequencies);
  std::vector<float> quarter = read(R"("rope_theta": 500, "head_dim": 32)").rope_frequencies;
  std::fill(quarter.begin() + 4, quarter.end(), 0);
  EXPECT_EQ(config.of_layer(2, false).rope_frequencies, quarter);
  EXPECT_EQ(config.of_layer(2, false).kv_heads, 1);
  EXPECT_EQ(config.of_layer(1, false).kv_heads, config.kv_heads);

  write("config.json", tiny_config(family + R"("per_layer_config": {"1": {"sliding_window": 4}})"));
  EXPECT_THAT(refusal(), HasSubstr("per_layer_config.1.sliding_window is 4, but only head_dim"));
  write("config.json", tiny_config(family + R"("per_layer_config": {"3": {}})"));
  EXPECT_THAT(refusal(), HasSubstr("the layers are 0 to 2"));
}

TEST_F(Config, LongRopeHasItsLongFactorsOnlyIfAsked) {
  ModelConfig config = read(R"("head_dim": 4, "rope_theta": 100, "original_max_position_embeddings": 256,
      "rope_scaling": {"type": "longrope", "short_factor": [1, 2], "long_factor": [4, 8]})");
  EXPECT_FLOAT_EQ(config.rope_scale, std::sqrt(1.25F));
  EXPECT_FALSE(config.extend_context(256));
  EXPECT_EQ(config.max_positions, 256);
  EXPECT_THAT(config.rope_frequencies, testing::Pointwise(testing::FloatEq(), {1.0F, 0.05F}));
  EXPECT_TRUE(config.extend_context(257));
  EXPECT_EQ(config.max_positions, 1024);
  EXPECT_THAT(config.rope_frequencies, testing::Pointwise(testing::FloatEq(), {0.25F, 0.0125F}));
}

TEST_F(Config, RefusalsNameTheFileKeyAndValue) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"("model_type": "bert")", R"(model_type is "bert", but the supported types are )"},
      {R"("model_type": "\u001b[2J")", R"(model_type is "\x1b[2J")"},
      {R"("num_local_experts": 8)", "num_local_experts is 8, but this family has no experts"},
      {R"("architectures": ["LlamaForTokenClassification"])", R"(architectures[0] is "LlamaForToken)"},
      {R"("model_type": "phi3", "num_hidden_layers": 1, "sliding_window": 8, "layer_types": ["full_attention"])",
       "layer_types is a list, but this family gives every layer the window"},
      {R"("model_type": "gemma3_text", "rope_scaling": {"type": "linear", "factor": 8})",
       "rope_scaling.rope_type is"},
      {R"("is_causal": false)", "is_causal is false, but only causal"},
      {R"("is_encoder_decoder": true)", "is_encoder_decoder is true"},
      {R"("auto_map": {"AutoModelForCausalLM": "my.NewForCausalLM"})", "auto_map.AutoModelForCausalLM is"},
      {R"("auto_map": {"AutoConfig": "my.Config"}, "architectures": ["NewForCausalLM"])",
       R"(architectures[0] is "NewForCausalLM", but that class is the checkpoint's own code (auto_map))"},
      {R"("per_layer_config": {"1": {"sliding_window": 4}})", "per_layer_config is an object"},
      {R"("configuration_files": ["config.5.0.0.json"])", "configuration_files is a list"},
      {R"("limit": [0, Infinity], "model_type": "mamba2")", R"(model_type is "mamba2")"},
      {R"("rms_norm_eps": NaN)", "rms_norm_eps is NaN, but it must be a finite number"},
      {R"("rope_scaling": -Infinity)", "rope_scaling is -Infinity"},
      {R"("rope_theta": {"__float__": "Infinity"})", "rope_theta is Infinity"},
      {R"("model_type": "\" NaN \\", "x": NaN)", R"(model_type is "\" NaN \\", but)"},
      {R"("hidden_act": "relu2")", R"(hidden_act is "relu2")"},
      {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor is 0.5"},
      {R"("rope_parameters": {"partial_rotary_factor": 0.5})",
       "rope_parameters.partial_rotary_factor is 0.5"},
      {R"("rope_scaling": {"type": "dynamic"})", R"(rope_scaling.type is "dynamic")"},
      {R"("rope_scaling": {"rope_type": "linear"})", "rope_scaling.factor is missing"},
      {R"("rope_scaling": 2)", "rope_scaling is 2, but it must be an object"},
      {R"("rope_parameters": {"full_attention": {}})", "rope_parameters.full_attention is an object"},
      {R"("rope_theta": 1e300)", "rope_theta is 1e+300"},
      {R"("hidden_size": "64")", R"(hidden_size is "64", but it must be an integer)"},
      {R"("hidden_size": null)", "hidden_size is null"},
      {R"("vocab_size": 18446744073709551615)", "vocab_size is 18446744073709551615"},
      {R"("num_hidden_layers": 0)", "num_hidden_layers is 0"},
      {R"("num_key_value_heads": 3)", "num_key_value_heads is 3, but it must divide"},
      {R"("head_dim": 15)", "head_dim is 15"},
      {R"("rms_norm_eps": -1)", "rms_norm_eps is -1"},
      {R"("tie_word_embeddings": "yes")", R"(tie_word_embeddings is "yes")"},
      {R"("eos_token_id": [1, "</s>"])", R"(eos_token_id[1] is "</s>")"},
      {R"("model_type": "mistral", "layer_types": [])", "layer_types is a list, but it has 0 entries"},
      {R"("vocab_size": )" + std::string(100'000, '[') + std::string(100'000, ']'), "vocab_size is a list"},
  };
  for (const auto& [changes, message] : cases) {
    write("config.json", tiny_config(changes));
    EXPECT_THAT(refusal(), HasSubstr("config.json: " + message));
  }
}

TEST_F(Config, AcceptsWhatChangesNothing) {
  for (
      const char* changes :
      {R"("is_causal": true, "per_layer_config": {})", R"("unread": [NaN,-Infinity,Infinity])",
       R"("auto_map": {"AutoTokenizer": ["my.Tokenizer", null]}, "architectures": ["NewForCausalLM"])",
       R"("auto_map": {"AutoModelForCausalLM": "my.LlamaForCausalLM"}, "architectures": ["LLaMAForCausalLM"])"})
    EXPECT_EQ(read(changes).vocab, 300) << changes;
}

TEST_F(Config, AcceptsAByteOrderMark) {
  write("config.json", "\xEF\xBB\xBF" + tiny_config());
  EXPECT_EQ(read_config(folder_).vocab, 300);
}

TEST_F(Config, NamesAnUnreadableFile) {
  EXPECT_THAT(refusal(), HasSubstr("has no config.json"));
  write("adapter_config.json", "{}");
  EXPECT_THAT(refusal(), HasSubstr("holds a LoRA adapter"));
  write("config.json", "[]");
  EXPECT_THAT(refusal(), HasSubstr("config.json: the content is a list"));
  write("config.json", "\xFF\xFE{");
  EXPECT_THAT(refusal(), HasSubstr("config.json: is saved as UTF-16"));
  write("config.json", "");
  EXPECT_THAT(refusal(), HasSubstr("config.json: is not valid JSON"));
  write("config.json", tiny_config());
  write("generation_config.json", "{\n,");
  EXPECT_THAT(refusal(), HasSubstr("generation_config.json: is not valid JSON: parse error at line 2"));
}

TEST(NamedShape, HasThePublishedParameterCount) {
  const std::map<std::string, double> billions = {
      {"smollm2-135m", 0.1345},  {"llama-3.2-1b", 1.236},      {"llama-3.1-8b", 8.03},
      {"qwen3-0.6b", 0.596},     {"qwen3-1.7b", 1.72},         {"qwen3-8b", 8.19},
      {"qwen2.5-7b", 7.616},     {"mistral-small-24b", 23.57}, {"llama-3.3-70b", 70.55},
      {"gemma-4-31b", 30.7},     {"gemma-4-26b-a4b", 25.23},   {"qwen3-30b-a3b", 30.53},
      {"gpt-oss-20b", 20.91},    {"gpt-oss-120b", 116.83},     {"qwen3.8-27b", 26.9},
      {"qwen3.6-35b-a3b", 34.66}};
  for (const std::string& name : shape_names()) {
    double parameters = 0;
    for (const auto& [tensor, spec] : graph_of(named_shape(name).value_or(ModelConfig{})).weights())
      parameters += 1.0 * spec.rows() * std::max(spec.cols, 1);
    EXPECT_NEAR(parameters / 1e9 / billions.at(name), 1, 1e-3) << name;
  }
  for (const char* name :
       {"mistral-small-24b", "qwen2.5-7b", "qwen3-8b"})  // whose families may have a window
    EXPECT_THAT(windows_of(named_shape(name).value_or(ModelConfig{})), testing::Each(0)) << name;
  EXPECT_FALSE(named_shape("llama"));
}

}  // namespace
}  // namespace vdcores
