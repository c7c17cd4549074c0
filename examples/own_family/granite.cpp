// Granite, which is not built in: a Llama with four multipliers.
// Usage: VDCORES_PLUGIN=granite.so vdcores serve --model FOLDER

#include <vdcores/family.h>

namespace {

using namespace vdcores::graph;

Value scaled_attention(const Module& m, const Config& c, const Value& x) {
  const bool bias = c.flag("attention_bias");
  const Value q = rope(m["q_proj"].linear(x, c.heads * c.head_dim, bias), c);
  const Value k = rope(m["k_proj"].linear(x, c.kv_heads * c.head_dim, bias), c);
  const Value v = m["v_proj"].linear(x, c.kv_heads * c.head_dim, bias);
  const AttendOptions heads{.head_dim = c.head_dim, .score_scale = c.number("attention_multiplier", 1)};
  return m["o_proj"].linear(m.attend(q, k, v, heads), c.hidden, bias);
}

Value logits(const Module& root, const Config& c, const Value& tokens) {
  const float share = c.number("residual_multiplier", 1);
  Value x = root["model.embed_tokens"].embed(tokens, c.vocab, c.hidden) * c.number("embedding_multiplier", 1);
  for (int index = 0; index < c.layers; ++index) {
    const Module m = root["model.layers"][index];
    x = x + share * scaled_attention(m["self_attn"], c, m["input_layernorm"].rms_norm(x, c.eps));
    const Value normed = m["post_attention_layernorm"].rms_norm(x, c.eps);
    x = x + share * gated_mlp(m["mlp"], c, normed, c.flag("mlp_bias"));
  }
  return language_head(root, c, root["model.norm"].rms_norm(x, c.eps)) / c.number("logits_scaling", 1);
}

}  // namespace

Family granite() { return {.model_type = "granite", .logits = logits}; }
