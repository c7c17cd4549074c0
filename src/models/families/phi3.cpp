// Mistral with Q, K and V in one tensor, and gate and up in another. RoPE may turn a part of each head.

#include "models/families/families.h"

namespace vdcores::graph {
namespace {

constexpr auto kPhi3Defaults = R"({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
                               "rms_norm_eps": 1e-5, "partial_rotary_factor": 1})";

Value fused_attention(const Module& m, const Config& c, const Value& x, int window) {
  const int kv_cols = c.kv_heads * c.head_dim;
  const std::vector<Value> qkv = m["qkv_proj"].linears(x, {c.heads * c.head_dim, kv_cols, kv_cols});
  const Value q = rope(qkv[0], c), k = rope(qkv[1], c);
  return m["o_proj"].linear(m.attend(q, k, qkv[2], {c.head_dim, window}), c.hidden);
}

Value fused_mlp(const Module& m, const Config& c, const Value& x) {
  const std::vector<Value> gate_up = m["gate_up_proj"].linears(x, {c.inner, c.inner});
  return m["down_proj"].linear(map(activation(c), gate_up[0]) * gate_up[1], c.hidden);
}

Value phi3_logits(const Module& root, const Config& c, const Value& tokens) {
  const std::vector<int> windows = uniform_windows(c);
  return decoder(root, c, tokens, [&](const Module& m, int index, Value x) {
    x = x + fused_attention(m["self_attn"], c, m["input_layernorm"].rms_norm(x, c.eps), windows[index]);
    return x + fused_mlp(m["mlp"], c, m["post_attention_layernorm"].rms_norm(x, c.eps));
  });
}

}  // namespace

Family phi3() { return {"phi3", kPhi3Defaults, phi3_logits}; }

}  // namespace vdcores::graph
