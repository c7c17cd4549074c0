#include "models/families/families.h"

namespace vdcores {

Value attention_block(const Scope& layer, const ModelConfig& config, int index, Value x,
                      const HeadNorms& norms) {
  const Scope attn = layer.scope("self_attn");
  const int q_width = config.heads * config.head_dim, kv_width = config.kv_heads * config.head_dim;
  const Value qkv =
      attn.linear(x, {{"q_proj", q_width}, {"k_proj", kv_width}, {"v_proj", kv_width}},
                  {.norm = layer.rms("input_layernorm"), .bias = config.qkv_bias, .runs = config.kv_heads});
  const Value mixed = attn.attention(qkv, index, norms);
  return attn.linear(mixed, {{"o_proj", config.hidden}}, {.bias = config.output_bias, .add = x});
}

Value gated_mlp_block(const Scope& layer, const ModelConfig& config, Value x) {
  const Scope mlp = layer.scope("mlp");
  const Value inner =
      mlp.linear(x, {{"gate_proj", config.inner}, {"up_proj", config.inner}},
                 {.norm = layer.rms("post_attention_layernorm"), .bias = config.mlp_bias, .gate = true});
  return mlp.linear(inner, {{"down_proj", config.hidden}}, {.bias = config.mlp_bias, .add = x});
}

Value llama(const Scope& root, const ModelConfig& config) {
  Value x = root.embed({"model.embed_tokens", config.vocab}, config.hidden);
  for (int index = 0; index < config.layers; ++index) {
    const Scope layer = root.scope("model.layers", index);
    x = attention_block(layer, config, index, x);
    x = gated_mlp_block(layer, config, x);
  }
  return x;
}

}  // namespace vdcores
