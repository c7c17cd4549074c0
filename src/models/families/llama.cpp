#include "models/families/families.h"

namespace vdcores::graph {
namespace {

Value llama_logits(const Module& root, const Config& c, const Value& tokens) {
  const bool bias = c.flag("attention_bias"), mlp_bias = c.flag("mlp_bias");
  return decoder(root, c, tokens, [&](const Module& m, int /*index*/, Value x) {
    const Value normed = m["input_layernorm"].rms_norm(x, c.eps);
    x = x + self_attention(m["self_attn"], c, normed, {.qkv_bias = bias, .output_bias = bias});
    return x + gated_mlp(m["mlp"], c, m["post_attention_layernorm"].rms_norm(x, c.eps), mlp_bias);
  });
}

}  // namespace

Family llama() { return {"llama", R"({"max_position_embeddings": 2048})", llama_logits}; }

}  // namespace vdcores::graph
