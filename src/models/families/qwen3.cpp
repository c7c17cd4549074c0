#include "models/families/families.h"

namespace vdcores {

Value qwen3(const Scope& root, const ModelConfig& config) {
  Value x = root.embed({"model.embed_tokens", config.vocab}, config.hidden);
  for (int index = 0; index < config.layers; ++index) {
    const Scope layer = root.scope("model.layers", index), attn = layer.scope("self_attn");
    x = attention_block(layer, config, index, x,
                        {attn.gain("q_norm", config.head_dim), attn.gain("k_norm", config.head_dim)});
    x = gated_mlp_block(layer, config, x);
  }
  return x;
}

}  // namespace vdcores
