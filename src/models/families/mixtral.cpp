// Mistral with experts in place of the MLP.

#include "models/families/families.h"
#include "vdcores/experts.h"

namespace vdcores::graph {
namespace {

constexpr auto kMixtralDefaults = R"({
    "max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
    "num_local_experts": 8, "num_experts_per_tok": 2})";

Value mixtral_logits(const Module& root, const Config& c, const Value& tokens) {
  const std::vector<int> windows = uniform_windows(c);
  const int experts = c.integer(c.has("num_experts") ? "num_experts" : "num_local_experts");
  const ExpertOptions options{.chosen = c.integer("num_experts_per_tok"), .activation = activation(c)};
  return decoder(root, c, tokens, [&](const Module& m, int index, Value x) {
    x = x + self_attention(m["self_attn"], c, m["input_layernorm"].rms_norm(x, c.eps),
                           {.window = windows[index]});
    const Value normed = m["post_attention_layernorm"].rms_norm(x, c.eps);
    return x + expert_mlps(m["mlp.experts"], normed, m["mlp.gate"].linear(normed, experts), c.inner, options);
  });
}

}  // namespace

Family mixtral() { return {"mixtral", kMixtralDefaults, mixtral_logits}; }

}  // namespace vdcores::graph
