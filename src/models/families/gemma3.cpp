// Sliding layers between full ones, each kind with its own RoPE; a norm before and after each block; GELU.

#include <cmath>

#include "models/families/families.h"
#include "models/families/gemma.h"

namespace vdcores::graph {
namespace {

constexpr auto kGemma3Defaults = R"({
    "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
    "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "eos_token_id": 1,
    "max_position_embeddings": 131072, "sliding_window": 4096, "sliding_window_pattern": 6,
    "rope_parameters": {"sliding_attention": {}}, "rope_theta": 1e6, "rope_local_base_freq": 1e4})";

constexpr float kGainOffset = 1;

Value gemma3_logits(const Module& root, const Config& c, const Value& tokens) {
  if (c.flag("use_bidirectional_attention"))
    c.reject("use_bidirectional_attention", "only causal language models are supported");
  if (c.has("attn_logit_softcapping")) c.reject("attn_logit_softcapping", "only the logits can be capped");
  if (c.is_multimodal && c.has("final_logit_softcapping"))
    c.reject("final_logit_softcapping", "transformers does not apply it in a model that sees");
  if (c.number("query_pre_attn_scalar") <= 0) c.reject("query_pre_attn_scalar", "it must be positive");
  const std::vector<int> windows = sliding_windows(c, true, 0, c.integer("sliding_window_pattern", 0));
  const bool bias = c.flag("attention_bias");
  const auto norm = [&](const Module& m, const Value& x) { return m.rms_norm(x, c.eps, kGainOffset); };

  Value x = gemma::scaled(root["model.embed_tokens"].embed(tokens, c.vocab, c.hidden), c.hidden);
  for (int index = 0; index < c.layers; ++index) {
    const Module m = root["model.layers"][index];
    const Value mixed =
        self_attention(m["self_attn"], c.of_layer(index, windows[index] > 0), norm(m["input_layernorm"], x),
                       {.qkv_bias = bias,
                        .output_bias = bias,
                        .window = windows[index],
                        .head_norms = true,
                        .gain_offset = kGainOffset,
                        .score_scale = 1 / std::sqrt(c.number("query_pre_attn_scalar"))});
    x = x + norm(m["post_attention_layernorm"], mixed);
    const Value fed = gated_mlp(m["mlp"], norm(m["pre_feedforward_layernorm"], x), c.inner,
                                activation(c, "hidden_activation"));
    x = x + norm(m["post_feedforward_layernorm"], fed);
  }
  return gemma::capped_logits(root, c, norm(root["model.norm"], x));
}

}  // namespace

Family gemma3() { return {"gemma3_text", kGemma3Defaults, gemma3_logits, "gemma3"}; }

}  // namespace vdcores::graph
