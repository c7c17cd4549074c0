// The blocks that families share.

#include <algorithm>
#include <limits>

#include "base/require.h"
#include "checkpoint/json_value.h"
#include "models/families/families.h"
#include "vdcores/family.h"

namespace vdcores::graph {

Value rope(const Value& x, const Config& c) {
  return rope(x, c.rope_frequencies, {.head_dim = c.head_dim, .scale = c.rope_scale});
}

Value self_attention(const Module& m, const Config& c, const Value& x, const SelfAttention& options) {
  const auto rotated = [&](const std::string& which, int heads) {
    const Value plain = m[which + "_proj"].linear(x, heads * c.head_dim, options.qkv_bias);
    return rope(options.head_norms
                    ? m[which + "_norm"].head_norm(plain, c.head_dim, c.eps, options.gain_offset)
                    : plain,
                c);
  };
  const Value q = rotated("q", c.heads), k = rotated("k", c.kv_heads);
  const Value v = m["v_proj"].linear(x, c.kv_heads * c.head_dim, options.qkv_bias);
  const Value sinks = options.sinks ? m.row("sinks", c.heads) : Value{};
  const Value mixed =
      m.attend(q, k, v, {c.head_dim, options.window, options.score_scale, sinks, c.query_growth});
  return m["o_proj"].linear(mixed, c.hidden, options.output_bias);
}

Function activation(const Config& c, const std::string& key) {
  const std::string name = c.text(key, "silu");
  if (name == "silu" || name == "swish") return Function::kSilu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Function::kGeluTanh;
  if (name == "gelu") return Function::kGelu;
  c.reject(key, "the supported ones are silu, gelu and gelu_pytorch_tanh");
}

Value gated_mlp(const Module& m, const Value& x, int inner, Function activation, bool bias) {
  const Value gate = map(activation, m["gate_proj"].linear(x, inner, bias));
  const Value up = m["up_proj"].linear(x, inner, bias);
  return m["down_proj"].linear(gate * up, x.cols(), bias);
}

Value gated_mlp(const Module& m, const Config& c, const Value& x, bool bias) {
  for (const char* key : {"num_experts", "num_local_experts", "n_routed_experts"})
    if (c.number(key, 0) > 1) c.reject(key, "this family has no experts");
  return gated_mlp(m, x, c.inner, activation(c), bias);
}

Value language_head(const Module& root, const Config& c, const Value& x) {
  const Module owner = root[c.tied_embeddings ? "model.embed_tokens" : "lm_head"];
  return linear(x, owner.matrix("weight", c.vocab, x.cols()), {}, "lm_head");
}

Value decoder(const Module& root, const Config& c, const Value& tokens, const Layer& layer) {
  Value x = root["model.embed_tokens"].embed(tokens, c.vocab, c.hidden);
  for (int index = 0; index < c.layers; ++index) x = layer(root["model.layers"][index], index, x);
  return language_head(root, c, root["model.norm"].rms_norm(x, c.eps));
}

std::vector<int> sliding_windows(const Config& c, bool enabled, int full_layers, int full_every) {
  const JsonValue size = (*c.json)["sliding_window"], layer_types = (*c.json)["layer_types"];
  const auto window =
      static_cast<int>(enabled && size ? size.integer(1, std::numeric_limits<int>::max()) : 0);
  std::vector<int> windows(c.layers);
  if (!layer_types) {
    std::fill(windows.begin() + std::clamp(full_layers, 0, c.layers), windows.end(), window);
    for (int layer = full_every - 1; full_every > 0 && layer < c.layers; layer += full_every)
      windows[layer] = 0;
    return windows;
  }
  const std::vector<JsonValue> types = layer_types.items();
  if (std::ssize(types) != c.layers)
    layer_types.reject(fmt::format("it has {} entries for {} layers", types.size(), c.layers));
  for (int layer = 0; layer < c.layers; ++layer) {
    const std::string type = types[layer].string();
    if (type == "full_attention" || type == "attention") continue;
    if (type != "sliding_attention") types[layer].reject("it must be full_attention or sliding_attention");
    if (window == 0) types[layer].reject("no sliding window is in use");
    windows[layer] = window;
  }
  return windows;
}

std::vector<int> uniform_windows(const Config& c, bool enabled) {
  std::vector<int> windows = sliding_windows(c, enabled);
  if (enabled && c.has("sliding_window") && std::ranges::count(windows, 0) > 0)
    c.reject("layer_types", "this family gives every layer the window");
  return windows;
}

}  // namespace vdcores::graph
