// As Gemma 3, with larger heads in the full layers, normed values, and a factor on each layer. The small
// sizes give each layer an input of its own, and their last layers reuse the keys and values of earlier ones.

#include <algorithm>
#include <array>

#include "models/families/families.h"
#include "models/families/gemma.h"
#include "vdcores/experts.h"

namespace vdcores::graph {
namespace {

constexpr auto kGemma4Defaults = R"({
    "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "eos_token_id": 1,
    "max_position_embeddings": 131072, "sliding_window": 512, "per_layer_config": null,
    "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256,
    "rope_parameters": {"sliding_attention": {"rope_theta": 1e4}, "full_attention":
        {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})";

int first_to_reuse(const Config& c) { return c.layers - c.integer("num_kv_shared_layers", 0); }

/// `latest` is the last attention of this kind that has keys of its own.
Value attention_of(const Module& m, const Config& c, const Value& x, int window, bool reuses, Value& latest) {
  const bool bias = c.flag("attention_bias");
  const auto project = [&](const char* name, int heads) {
    return m[name].linear(x, heads * c.head_dim, bias);
  };
  const Value q = rope(m["q_norm"].head_norm(project("q_proj", c.heads), c.head_dim, c.eps), c);
  if (reuses && !latest)
    c.reject("num_kv_shared_layers", "a layer has no earlier one of its type to share with");
  if (reuses) return m["o_proj"].linear(attend_again(q, latest, m["attention"].name()), c.hidden, bias);

  const Value keys = project("k_proj", c.kv_heads),
              k = rope(m["k_norm"].head_norm(keys, c.head_dim, c.eps), c);
  const Value values = window == 0 && c.flag("attention_k_eq_v") ? keys : project("v_proj", c.kv_heads);
  latest = m.attend(q, k, head_norm(values, c.head_dim, c.eps),
                    {.head_dim = c.head_dim, .window = window, .score_scale = 1});
  return m["o_proj"].linear(latest, c.hidden, bias);
}

Value feed_forward(const Module& m, const Config& c, const Value& x, int inner) {
  const auto norm = [&](const char* name, const Value& y) { return m[name].rms_norm(y, c.eps); };
  const Function act = activation(c, "hidden_activation");
  const auto dense = [&] { return gated_mlp(m["mlp"], norm("pre_feedforward_layernorm", x), inner, act); };
  if (!c.flag("enable_moe_block")) return dense();
  // The router comes first, so that its logits cross to the other SMs while the dense MLP runs.
  const int count = c.integer("num_experts");
  const Value logits = m["router.proj"].linear(rms_norm(x, m.row("router.scale", c.hidden), c.eps), count);
  const Value shared = norm("post_feedforward_layernorm_1", dense());
  const Value routed = expert_mlps(m["experts"], norm("pre_feedforward_layernorm_2", x), logits,
                                   c.integer("moe_intermediate_size"),
                                   {.chosen = c.integer("top_k_experts"),
                                    .logit_scale = gemma::inverse_root(c.hidden),
                                    .scales = m.row("router.per_expert_scale", count),
                                    .activation = act});
  return shared + norm("post_feedforward_layernorm_2", routed);
}

/// From the token and from its embedding x. Empty in the larger sizes.
std::vector<Value> inputs_of_layers(const Module& m, const Config& c, const Value& tokens, const Value& x) {
  const int width = c.integer("hidden_size_per_layer_input", 0),
            vocab = c.integer("vocab_size_per_layer_input", 0);
  if (width == 0) return {};
  if (width > c.hidden) c.reject("hidden_size_per_layer_input", "it must be at most hidden_size");
  if (vocab < c.vocab) c.reject("vocab_size_per_layer_input", "it must be at least vocab_size");
  const Value own = gemma::scaled(m["embed_tokens_per_layer"].embed(tokens, vocab, c.layers * width), width);
  const Value projected =
      m["per_layer_model_projection"].linear(x, own.cols()) * gemma::inverse_root(c.hidden);
  const Value both = m["per_layer_projection_norm"].head_norm(projected, width, c.eps) + own;
  return split(both * gemma::inverse_root(2), std::vector(c.layers, width), "layer_inputs");
}

Value gemma4_logits(const Module& root, const Config& c, const Value& tokens) {
  if (c.text("use_bidirectional_attention", "") == "all")
    c.reject("use_bidirectional_attention", "only causal language models are supported");
  std::vector<int> windows = sliding_windows(c, true, 0, 6);
  windows.back() = 0;

  Value x = gemma::scaled(root["model.embed_tokens"].embed(tokens, c.vocab, c.hidden), c.hidden);
  const std::vector<Value> inputs = inputs_of_layers(root["model"], c, tokens, x);
  std::array<Value, 2> latest;
  for (int index = 0; index < c.layers; ++index) {
    const Module m = root["model.layers"][index];
    const bool is_sliding = windows[index] > 0, reuses = index >= first_to_reuse(c);
    const Value mixed =
        attention_of(m["self_attn"], c.of_layer(index, is_sliding), m["input_layernorm"].rms_norm(x, c.eps),
                     windows[index], reuses, latest[is_sliding ? 1 : 0]);
    x = x + m["post_attention_layernorm"].rms_norm(mixed, c.eps);
    const int inner = reuses && c.flag("use_double_wide_mlp") ? 2 * c.inner : c.inner;
    x = x + m["post_feedforward_layernorm"].rms_norm(feed_forward(m, c, x, inner), c.eps);
    if (!inputs.empty()) {
      const Value gate =
          map(activation(c, "hidden_activation"), m["per_layer_input_gate"].linear(x, inputs[index].cols()));
      x = x + m["post_per_layer_input_norm"].rms_norm(
                  m["per_layer_projection"].linear(gate * inputs[index], c.hidden), c.eps);
    }
    x = x * m.row("layer_scalar", 1);
  }
  return gemma::capped_logits(root, c, root["model.norm"].rms_norm(x, c.eps));
}

std::vector<std::string> unused_modules(const Config& c) {
  std::vector<std::string> modules;
  for (int index = std::max(0, first_to_reuse(c)); index < c.layers; ++index)
    for (const char* name : {"k_proj", "v_proj", "k_norm"})
      modules.push_back("model.layers." + std::to_string(index) + ".self_attn." + name);
  return modules;
}

}  // namespace

Family gemma4() { return {"gemma4_text", kGemma4Defaults, gemma4_logits, "gemma4", unused_modules}; }

}  // namespace vdcores::graph
