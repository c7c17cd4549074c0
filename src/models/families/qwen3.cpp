// Llama with an RMS norm of each query and key head.

#include "models/families/families.h"

namespace vdcores::graph {
namespace {

constexpr auto kQwen3Defaults =
    R"({"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128,
                               "sliding_window": 4096})";

Value qwen3_logits(const Module& root, const Config& c, const Value& tokens) {
  const std::vector<int> windows =
      sliding_windows(c, c.flag("use_sliding_window"), c.integer("max_window_layers", 28));
  const bool bias = c.flag("attention_bias");
  return decoder(root, c, tokens, [&](const Module& m, int index, Value x) {
    x = x +
        self_attention(m["self_attn"], c, m["input_layernorm"].rms_norm(x, c.eps),
                       {.qkv_bias = bias, .output_bias = bias, .window = windows[index], .head_norms = true});
    return x + gated_mlp(m["mlp"], c, m["post_attention_layernorm"].rms_norm(x, c.eps));
  });
}

}  // namespace

Family qwen3() { return {"qwen3", kQwen3Defaults, qwen3_logits}; }

}  // namespace vdcores::graph
