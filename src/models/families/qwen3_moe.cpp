// Qwen3 with experts in place of the MLP, in all layers or in some.

#include <algorithm>

#include "models/families/families.h"
#include "vdcores/experts.h"

namespace vdcores::graph {
namespace {

constexpr auto kQwen3MoeDefaults = R"({
    "max_position_embeddings": 32768, "intermediate_size": 6144, "num_key_value_heads": 4, "sliding_window": 4096,
    "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "decoder_sparse_step": 1})";

bool has_experts(const Config& c, int layer) {
  const int step = c.integer("decoder_sparse_step");
  if (step == 0) c.reject("decoder_sparse_step", "it must be at least 1");
  const JsonValue dense = (*c.json)["mlp_only_layers"];
  const auto is_this = [&](const JsonValue& item) { return item.number() == layer; };
  return (layer + 1) % step == 0 && !(dense && std::ranges::any_of(dense.items(), is_this));
}

Value mlp_or_experts(const Module& m, const Config& c, int layer, const Value& x) {
  const int experts = c.integer(c.has("num_local_experts") ? "num_local_experts" : "num_experts");
  if (experts == 0 || !has_experts(c, layer)) return gated_mlp(m, x, c.inner, activation(c));
  return expert_mlps(m["experts"], x, m["gate"].linear(x, experts), c.integer("moe_intermediate_size"),
                     {.chosen = c.integer("num_experts_per_tok"),
                      .renormalize = c.flag("norm_topk_prob"),
                      .activation = activation(c)});
}

Value qwen3_moe_logits(const Module& root, const Config& c, const Value& tokens) {
  const std::vector<int> windows = uniform_windows(c, c.flag("use_sliding_window"));
  const bool bias = c.flag("attention_bias");
  return decoder(root, c, tokens, [&](const Module& m, int index, Value x) {
    x = x +
        self_attention(m["self_attn"], c, m["input_layernorm"].rms_norm(x, c.eps),
                       {.qkv_bias = bias, .output_bias = bias, .window = windows[index], .head_norms = true});
    return x + mlp_or_experts(m["mlp"], c, index, m["post_attention_layernorm"].rms_norm(x, c.eps));
  });
}

}  // namespace

Family qwen3_moe() { return {"qwen3_moe", kQwen3MoeDefaults, qwen3_moe_logits}; }

}  // namespace vdcores::graph
