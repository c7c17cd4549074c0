// Llama with an RMS norm of each query and key head.

#include "models/families/families.h"

namespace vdcores::graph {
namespace {

constexpr auto kDefaults = R"({"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128,
                               "sliding_window": 4096})";

Value normed_attention(const Module& m, const Config& c, const Value& x, int window) {
  const bool bias = c.flag("attention_bias");
  Value q = m["q_proj"].linear(x, c.heads * c.head_dim, bias);
  Value k = m["k_proj"].linear(x, c.kv_heads * c.head_dim, bias);
  const Value v = m["v_proj"].linear(x, c.kv_heads * c.head_dim, bias);
  q = rope(m["q_norm"].head_norm(q, c.head_dim, c.eps), c);
  k = rope(m["k_norm"].head_norm(k, c.head_dim, c.eps), c);
  return m["o_proj"].linear(m.attend(q, k, v, {c.head_dim, window}), c.hidden, bias);
}

Value logits(const Module& root, const Config& c, const Value& tokens) {
  const std::vector<int> windows =
      sliding_windows(c, c.flag("use_sliding_window"), c.integer("max_window_layers", 28));
  return decoder(root, c, tokens, [&](const Module& m, int index, Value x) {
    x = x + normed_attention(m["self_attn"], c, m["input_layernorm"].rms_norm(x, c.eps), windows[index]);
    return x + gated_mlp(m["mlp"], c, m["post_attention_layernorm"].rms_norm(x, c.eps));
  });
}

}  // namespace

Family qwen3() { return {"qwen3", kDefaults, logits}; }

}  // namespace vdcores::graph
