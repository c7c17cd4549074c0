// Qwen3.5, 3.6 and 3.8: three layers of Gated DeltaNet to one of attention, whose result is gated. Each
// has an MLP, or routed experts beside a shared one.

#include "models/families/qwen3_5.h"

#include <string>
#include <vector>

#include "models/families/families.h"
#include "vdcores/experts.h"
#include "vdcores/recurrent.h"

namespace vdcores::graph {
namespace qwen {
namespace {

std::string defaults_with(const std::string& sizes) {
  return R"({"vocab_size": 248320, "max_position_embeddings": 32768, "num_attention_heads": 16,
             "head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4,
             "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4,
             "linear_key_head_dim": 128, "linear_value_head_dim": 128, )" +
         sizes + "}";
}

int small_count(const Config& c, const char* key) {
  constexpr int kMost = 1024;
  if (c.integer(key) == 0 || c.integer(key) > kMost) c.reject(key, "it must be from 1 to 1024");
  return c.integer(key);
}

Value delta_net(const Module& m, const Config& c, const Value& x) {
  for (const char* key : {"hidden_act", "output_gate_type"})
    if (activation(c, key) != Function::kSilu) c.reject(key, "Gated DeltaNet takes only silu");
  const DeltaRuleOptions rule{
      small_count(c, "linear_num_key_heads"),   small_count(c, "linear_num_value_heads"),
      small_count(c, "linear_key_head_dim"),    small_count(c, "linear_value_head_dim"),
      small_count(c, "linear_conv_kernel_dim"), c.eps};
  const int keys = rule.key_heads * rule.key_dim, values = rule.value_heads * rule.value_dim;
  const Value qkv = m["in_proj_qkv"].linear(x, 2 * keys + values), z = m["in_proj_z"].linear(x, values);
  const Value b = m["in_proj_b"].linear(x, rule.value_heads), a = m["in_proj_a"].linear(x, rule.value_heads);
  return m["out_proj"].linear(gated_delta_rule(m, qkv, z, b, a, rule), c.hidden);
}

Value gated_attention(const Module& m, const Config& c, const Value& x) {
  if (!c.flag("attn_output_gate", true)) c.reject("attn_output_gate", "only true is supported");
  const bool bias = c.flag("attention_bias");
  const int dim = c.head_dim;
  const auto project = [&](const char* name, int heads) { return m[name].linear(x, heads * dim, bias); };
  const std::vector<Value> q_and_gate = split(project("q_proj", 2 * c.heads), {dim, dim}, m["q"].name());
  const Value q = rope(m["q_norm"].head_norm(q_and_gate[0], dim, c.eps, 1), c);
  const Value k = rope(m["k_norm"].head_norm(project("k_proj", c.kv_heads), dim, c.eps, 1), c);
  const Value mixed = m.attend(q, k, project("v_proj", c.kv_heads), {.head_dim = dim});
  return m["o_proj"].linear(mixed * map(Function::kSigmoid, q_and_gate[1]), c.hidden, bias);
}

// The shared expert is gated before its last product, so that both additions fold.
Value plus_experts(const Module& m, const Config& c, const Value& residual, const Value& x) {
  if (!c.flag("norm_topk_prob", true)) c.reject("norm_topk_prob", "only true is supported");
  const Module shared = m["shared_expert"];
  const int width = c.integer("shared_expert_intermediate_size");
  const Value logits = m["gate"].linear(x, c.integer("num_experts"));
  const Value share = m["shared_expert_gate"].linear(x, 1);
  const Value gate = map(activation(c), shared["gate_proj"].linear(x, width));
  const Value inner = gate * shared["up_proj"].linear(x, width);
  const Value factor = map(Function::kSigmoid, share, m["shared_expert_gate.sigmoid"].name());
  const Value gated = map(Function::kMultiply, inner, factor, m["shared_expert_gate.multiply"].name());
  const Value sum = residual + shared["down_proj"].linear(gated, c.hidden);
  return sum + expert_mlps(m["experts"], x, logits, c.integer("moe_intermediate_size"),
                           {.chosen = c.integer("num_experts_per_tok"), .activation = activation(c)});
}

bool is_recurrent(const Config& c, int index) {
  if (!c.has("layer_types")) return (index + 1) % small_count(c, "full_attention_interval") != 0;
  const std::vector<std::string> types = c.texts("layer_types");
  if (std::ssize(types) != c.layers) c.reject("layer_types", "it must have an entry for each layer");
  if (types[index] != "linear_attention" && types[index] != "full_attention")
    c.reject("layer_types", "each entry must be linear_attention or full_attention");
  return types[index] == "linear_attention";
}

Value logits(const Module& root, const Config& c, const Value& tokens) {
  Value x = root["model.embed_tokens"].embed(tokens, c.vocab, c.hidden);
  for (int index = 0; index < c.layers; ++index)
    x = layer(root["model.layers"][index], c, x, is_recurrent(c, index));
  return language_head(root, c, norm(root["model.norm"], c, x));
}

}  // namespace

Value norm(const Module& m, const Config& c, const Value& x) { return m.rms_norm(x, c.eps, 1); }

Value layer(const Module& m, const Config& c, Value x, bool is_recurrent) {
  const Value normed = norm(m["input_layernorm"], c, x);
  x = x +
      (is_recurrent ? delta_net(m["linear_attn"], c, normed) : gated_attention(m["self_attn"], c, normed));
  const Value again = norm(m["post_attention_layernorm"], c, x);
  return c.has("num_experts") ? plus_experts(m["mlp"], c, x, again) : x + gated_mlp(m["mlp"], c, again);
}

}  // namespace qwen

Family qwen3_5() {
  constexpr auto kSizes =
      R"("hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "num_key_value_heads": 4)";
  return {"qwen3_5_text", qwen::defaults_with(kSizes), qwen::logits, "qwen3_5"};
}

Family qwen3_5_moe() {
  constexpr auto kSizes = R"("hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2,
      "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
      "shared_expert_intermediate_size": 512)";
  return {"qwen3_5_moe_text", qwen::defaults_with(kSizes), qwen::logits, "qwen3_5_moe"};
}

}  // namespace vdcores::graph
