// Well-known models, for use with random weights.

#include "models/shapes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "base/require.h"
#include "checkpoint/config.h"
#include "checkpoint/json_value.h"

namespace vdcores {
namespace {

/// A model whose layers are all alike, with attention and a gated MLP.
struct PlainShape {
  std::string_view name;
  std::string_view family;
  int hidden, inner, layers, heads, kv_heads, head_dim, vocab, max_positions;
  double eps, theta;
  bool tied;
  int llama3_factor = 0;
};

// clang-format off
constexpr std::array kPlainShapes = {
    //                                        hidden  inner  layers heads kv  head  vocab   positions eps  theta tied
    PlainShape{"smollm2-135m",      "llama",   576,   1536,  30,    9,    3,  64,   49152,  8192,    1e-5, 1e5, true},
    PlainShape{"llama-3.2-1b",      "llama",   2048,  8192,  16,    32,   8,  64,   128256, 131072,  1e-5, 5e5, true, 32},
    PlainShape{"llama-3.1-8b",      "llama",   4096,  14336, 32,    32,   8,  128,  128256, 131072,  1e-5, 5e5, false, 8},
    PlainShape{"llama-3.3-70b",     "llama",   8192,  28672, 80,    64,   8,  128,  128256, 131072,  1e-5, 5e5, false, 8},
    PlainShape{"qwen3-0.6b",        "qwen3",   1024,  3072,  28,    16,   8,  128,  151936, 40960,   1e-6, 1e6, true},
    PlainShape{"qwen3-1.7b",        "qwen3",   2048,  6144,  28,    16,   8,  128,  151936, 40960,   1e-6, 1e6, true},
    PlainShape{"qwen3-8b",          "qwen3",   4096,  12288, 36,    32,   8,  128,  151936, 40960,   1e-6, 1e6, false},
    PlainShape{"qwen2.5-7b",        "qwen2",   3584,  18944, 28,    28,   4,  128,  152064, 32768,   1e-6, 1e6, false},
    PlainShape{"mistral-small-24b", "mistral", 5120,  32768, 40,    32,   8,  128,  131072, 32768,   1e-5, 1e8, false},
};
// clang-format on

std::string config_text(const PlainShape& s) {
  return fmt::format(
      R"({{"model_type": "{}", "hidden_size": {}, "intermediate_size": {}, "num_hidden_layers": {},
           "num_attention_heads": {}, "num_key_value_heads": {}, "head_dim": {}, "vocab_size": {},
           "max_position_embeddings": {}, "rms_norm_eps": {}, "tie_word_embeddings": {},
           "sliding_window": null,
           "rope_parameters": {{"rope_theta": {}, "rope_type": "{}", "factor": {}, "low_freq_factor": 1,
                                "high_freq_factor": 4, "original_max_position_embeddings": 8192}}}})",
      s.family, s.hidden, s.inner, s.layers, s.heads, s.kv_heads, s.head_dim, s.vocab, s.max_positions, s.eps,
      s.tied, s.theta, s.llama3_factor != 0 ? "llama3" : "default", s.llama3_factor);
}

std::string gpt_oss_text(int layers, int experts) {
  return fmt::format(
      R"({{"model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64,
           "vocab_size": 201088, "num_hidden_layers": {}, "num_local_experts": {},
           "quantization_config": {{"quant_method": "mxfp4"}}}})",
      layers, experts);
}

struct NamedShape {
  std::string name;
  std::string config;  // as in a config.json
};

/// The others, without the keys that have their family's default.
std::vector<NamedShape> other_shapes() {
  return {
      {"gemma-4-31b", R"({
          "model_type": "gemma4_text", "hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 60,
          "num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4,
          "global_head_dim": 512, "attention_k_eq_v": true, "sliding_window": 1024,
          "hidden_size_per_layer_input": 0, "max_position_embeddings": 262144,
          "final_logit_softcapping": 30.0, "eos_token_id": null})"},
      {"gemma-4-26b-a4b", R"({
          "model_type": "gemma4_text", "hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16,
          "num_key_value_heads": 8, "num_global_key_value_heads": 2, "attention_k_eq_v": true,
          "enable_moe_block": true, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704,
          "sliding_window": 1024, "hidden_size_per_layer_input": 0, "max_position_embeddings": 262144,
          "final_logit_softcapping": 30.0, "eos_token_id": null})"},
      {"qwen3.8-27b", R"({
          "model_type": "qwen3_5_text", "hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64,
          "num_attention_heads": 24, "linear_num_value_heads": 48, "max_position_embeddings": 262144,
          "rope_theta": 1e7})"},
      {"qwen3.6-35b-a3b",
       R"({"model_type": "qwen3_5_moe_text", "max_position_embeddings": 262144, "rope_theta": 1e7})"},
      {"qwen3-30b-a3b", R"({
          "model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32,
          "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960, "rope_theta": 1e6,
          "norm_topk_prob": true})"},
      {"gpt-oss-20b", gpt_oss_text(24, 32)},
      {"gpt-oss-120b", gpt_oss_text(36, 128)},
  };
}

std::vector<NamedShape> all_shapes() {
  std::vector<NamedShape> shapes;
  shapes.reserve(kPlainShapes.size());
  for (const PlainShape& shape : kPlainShapes)
    shapes.push_back({std::string(shape.name), config_text(shape)});
  for (NamedShape& shape : other_shapes()) shapes.push_back(std::move(shape));
  return shapes;
}

std::optional<std::string> config_of(std::string_view name) {
  for (const NamedShape& shape : all_shapes())
    if (shape.name == name) return shape.config;
  return std::nullopt;
}

}  // namespace

std::optional<ModelConfig> named_shape(std::string_view name) {
  const std::optional<std::string> text = config_of(name);
  if (!text) return std::nullopt;
  return parse_config(JsonValue::parse(*text, std::string(name)));
}

std::string shape_config_text(std::string_view name) {
  if (std::optional<std::string> text = config_of(name)) return *std::move(text);
  refuse("{}: is not one of the shapes {}", name, fmt::join(shape_names(), ", "));
}

std::vector<std::string> shape_names() {
  std::vector<std::string> names;
  for (const NamedShape& shape : all_shapes()) names.push_back(shape.name);
  return names;
}

}  // namespace vdcores
