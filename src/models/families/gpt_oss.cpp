// Experts with biases and a clamped gate. Attention has sinks, and a window on every other layer.

#include "models/families/families.h"
#include "vdcores/experts.h"

namespace vdcores::graph {
namespace {

constexpr auto kGptOssDefaults = R"({
    "max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5,
    "sliding_window": 128, "attention_bias": true, "num_local_experts": 128, "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702, "swiglu_limit": 7, "rope_theta": 150000,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}})";

Value gpt_oss_logits(const Module& root, const Config& c, const Value& tokens) {
  const std::vector<int> windows = sliding_windows(c, true, 0, 2);
  const bool bias = c.flag("attention_bias");
  const int experts = c.integer(c.has("num_experts") ? "num_experts" : "num_local_experts");
  const ExpertOptions options{.chosen = c.integer("num_experts_per_tok"),
                              .sharpness = c.number("swiglu_alpha"),
                              .limit = c.number("swiglu_limit"),
                              .up_offset = 1};
  if (options.limit <= 0) c.reject("swiglu_limit", "it must be positive");
  return decoder(root, c, tokens, [&](const Module& m, int index, Value x) {
    x = x + self_attention(m["self_attn"], c, m["input_layernorm"].rms_norm(x, c.eps),
                           {.qkv_bias = bias, .output_bias = bias, .window = windows[index], .sinks = true});
    const Value normed = m["post_attention_layernorm"].rms_norm(x, c.eps);
    return x + expert_mlps(m["mlp.experts"], normed, m["mlp.router"].linear(normed, experts, true), c.inner,
                           options, true);
  });
}

}  // namespace

Family gpt_oss() { return {"gpt_oss", kGptOssDefaults, gpt_oss_logits}; }

}  // namespace vdcores::graph
