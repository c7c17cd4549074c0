// Llama with a bias on Q, K and V, and a window in the upper layers if that is enabled.

#include "models/families/families.h"

namespace vdcores::graph {
namespace {

constexpr auto kQwen2Defaults =
    R"({"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096})";

Value qwen2_logits(const Module& root, const Config& c, const Value& tokens) {
  const std::vector<int> windows =
      sliding_windows(c, c.flag("use_sliding_window"), c.integer("max_window_layers", 28));
  return decoder(root, c, tokens, [&](const Module& m, int index, Value x) {
    const Value normed = m["input_layernorm"].rms_norm(x, c.eps);
    x = x + self_attention(m["self_attn"], c, normed, {.qkv_bias = true, .window = windows[index]});
    return x + gated_mlp(m["mlp"], c, m["post_attention_layernorm"].rms_norm(x, c.eps));
  });
}

}  // namespace

Family qwen2() { return {"qwen2", kQwen2Defaults, qwen2_logits}; }

}  // namespace vdcores::graph
