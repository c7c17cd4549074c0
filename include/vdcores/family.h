// A model family: the mathematics of one `model_type`, in the operators of vdcores/graph.h. The engine serves
// any that is registered. See docs/adding-a-model.md.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "vdcores/graph.h"

namespace vdcores {
class JsonValue;  // not part of the interface
}

namespace vdcores::graph {

/// A checkpoint's config.json. The fields are what all decoders share, with defaults and older spellings
/// resolved; the methods read any other key. A key of the wrong type throws an `InputError` that names it, as
/// does one that is absent or null and has no fallback.
struct Config {
  int vocab = 0;
  int hidden = 0;
  int inner = 0;  ///< The MLP's width.
  int layers = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  float eps = 0;
  bool tied_embeddings = false;
  bool is_multimodal = false;           ///< The keys are those of `text_config`.
  std::vector<float> rope_frequencies;  ///< Radians per position for each of a head's pairs that turn.
  float rope_scale = 1;
  QueryGrowth query_growth;  ///< None unless sequences may be long enough for it to begin.

  /// With the heads and the RoPE of one layer, for a family in which they differ.
  [[nodiscard]] Config of_layer(int index, bool is_sliding) const;

  [[nodiscard]] bool has(const std::string& key) const;
  [[nodiscard]] bool flag(const std::string& key, bool fallback = false) const;
  /// Not negative.
  [[nodiscard]] int integer(const std::string& key, std::optional<int> fallback = {}) const;
  [[nodiscard]] float number(const std::string& key, std::optional<float> fallback = {}) const;
  [[nodiscard]] std::string text(const std::string& key,
                                 const std::optional<std::string>& fallback = {}) const;
  /// Empty if the key is absent.
  [[nodiscard]] std::vector<std::string> texts(const std::string& key) const;
  /// Throws "config.json: KEY is VALUE, but OBJECTION".
  [[noreturn]] void reject(const std::string& key, const std::string& objection) const;

  std::shared_ptr<const JsonValue> json;  // not part of the interface
};

/// A module of a checkpoint, such as "model.layers.3.mlp". Its operators find their tensors under its name,
/// and take that name themselves.
class Module {
 public:
  Module operator[](const std::string& child) const;
  Module operator[](int index) const { return (*this)[std::to_string(index)]; }
  [[nodiscard]] const std::string& name() const { return name_; }

  /// Its tensors, for `linear` and `gather` or for operators that take a row. `offset` is added
  /// to a row as it is loaded, for gains that are stored as w and mean 1 + w.
  [[nodiscard]] Value matrix(const std::string& tensor, int rows, int cols) const;
  [[nodiscard]] Value row(const std::string& tensor, int cols, float offset = 0) const;

  [[nodiscard]] Value embed(const Value& tokens, int vocab, int cols) const;
  /// Adapters apply to it, unless it is the model's last product.
  [[nodiscard]] Value linear(const Value& x, int cols, bool bias = false) const;
  /// A product for each range of rows of its one weight.
  [[nodiscard]] std::vector<Value> linears(const Value& x, const std::vector<int>& widths) const;
  [[nodiscard]] Value rms_norm(const Value& x, float eps, float gain_offset = 0) const;
  [[nodiscard]] Value head_norm(const Value& x, int head_dim, float eps, float gain_offset = 0) const;

  // These two declare state, which the engine keeps for each sequence.
  /// Causal attention over a paged KV cache of its own shape and window.
  [[nodiscard]] Value attend(const Value& q, const Value& k, const Value& v,
                             const AttendOptions& options) const;
  /// For each token, x at the token before it; zeros for the first. It keeps one row.
  [[nodiscard]] Value previous(const Value& x) const;

 private:
  friend class Builder;
  Module(std::shared_ptr<Builder> builder, std::string name)
      : builder_(std::move(builder)), name_(std::move(name)) {}

  std::shared_ptr<Builder> builder_;
  std::string name_;
};

struct Family {
  std::string model_type;
  /// A JSON object with transformers' values for keys that config.json leaves out. `partial_rotary_factor`,
  /// `per_layer_config` and `rope_parameters.sliding_attention` are refused unless they are among them.
  std::string defaults = "{}";
  /// From a step's tokens to a row of logits for each. It is called while a model loads, and never for a
  /// step.
  std::function<Value(const Module& root, const Config& config, const Value& tokens)> logits;
  /// The `model_type` of checkpoints that can also see, and have this family under `text_config`.
  std::string multimodal_type;
  /// Optional: modules that a checkpoint may have although the model does not read them.
  std::function<std::vector<std::string>(const Config& config)> unused_modules;
  /// As `defaults`, for the keys beside `text_config`.
  std::string multimodal_defaults = "{}";
};

/// For the rest of the process, in place of any family of that `model_type`.
void register_family(Family family);

// Blocks that many families share, with the names that transformers gives their modules.

/// With the configuration's frequencies.
Value rope(const Value& x, const Config& config);

struct SelfAttention {
  bool qkv_bias = false;
  bool output_bias = false;
  int window = 0;
  bool head_norms = false;  ///< q_norm and k_norm, before RoPE.
  float gain_offset = 0;    ///< Of those.
  bool sinks = false;
  float score_scale = 0;  ///< 0 for the inverse root of a head's size.
};

/// q_proj, k_proj and v_proj, then RoPE, attention and o_proj.
Value self_attention(const Module& m, const Config& config, const Value& x,
                     const SelfAttention& options = {});
/// The function that a key such as `hidden_act` names.
Function activation(const Config& config, const std::string& key = "hidden_act");
/// down_proj(activation(gate_proj(x)) * up_proj(x)).
Value gated_mlp(const Module& m, const Value& x, int inner, Function activation, bool bias = false);
/// The same with the configuration's width and `hidden_act`. It refuses a configuration that has experts.
Value gated_mlp(const Module& m, const Config& config, const Value& x, bool bias = false);
/// lm_head, or the embeddings if they are tied.
Value language_head(const Module& root, const Config& config, const Value& x);

using Layer = std::function<Value(const Module& m, int index, const Value& x)>;

/// The embeddings, `layer` for each of model.layers, the last norm and the head.
Value decoder(const Module& root, const Config& config, const Value& tokens, const Layer& layer);

/// Each layer's window, or 0, from `sliding_window` and `layer_types`. Without the latter, all layers but the
/// first `full_layers` have the window; but with `full_every`, the last of each so many has none.
std::vector<int> sliding_windows(const Config& config, bool enabled = true, int full_layers = 0,
                                 int full_every = 0);

}  // namespace vdcores::graph
