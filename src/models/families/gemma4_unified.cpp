// Gemma 4 in the size that sees without a vision tower. Its text differs only in its defaults.

#include "models/families/families.h"

namespace vdcores::graph {

Family gemma4_unified() {
  Family family = gemma4();
  family.model_type = "gemma4_unified_text";
  family.multimodal_type = "gemma4_unified";
  family.defaults = R"({
      "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
      "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
      "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "eos_token_id": 1,
      "max_position_embeddings": 262144, "sliding_window": 1024, "per_layer_config": null,
      "rope_parameters": {"sliding_attention": {"rope_theta": 1e4}, "full_attention":
          {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})";
  return family;
}

}  // namespace vdcores::graph
