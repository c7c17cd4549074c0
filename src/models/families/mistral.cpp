// Llama with a sliding window.

#include "models/families/families.h"

namespace vdcores::graph {
namespace {

constexpr auto kMistralDefaults =
    R"({"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096})";
constexpr auto kMinistralDefaults = R"({
    "max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1,
                        "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}})";
constexpr auto kMultimodalDefaults = R"({"tie_word_embeddings": true})";

Value mistral_logits(const Module& root, const Config& c, const Value& tokens) {
  const bool reads_layer_types = !c.is_multimodal && c.text("model_type") == "mistral";
  const std::vector<int> windows = reads_layer_types ? sliding_windows(c) : uniform_windows(c);
  return decoder(root, c, tokens, [&](const Module& m, int index, Value x) {
    const Value normed = m["input_layernorm"].rms_norm(x, c.eps);
    x = x + self_attention(m["self_attn"], c, normed, {.window = windows[index]});
    return x + gated_mlp(m["mlp"], c, m["post_attention_layernorm"].rms_norm(x, c.eps));
  });
}

}  // namespace

Family mistral() {
  return {"mistral", kMistralDefaults, mistral_logits, "mistral3", {}, kMultimodalDefaults};
}
Family ministral3() {
  return {"ministral3", kMinistralDefaults, mistral_logits, "mistral3", {}, kMultimodalDefaults};
}

}  // namespace vdcores::graph
