#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace vdcores {

class JsonValue;

/// What a checkpoint's configuration says, with every default and older spelling resolved.
struct ModelConfig {
  std::string family;  // "llama", "qwen3", "qwen2" or "mistral"
  int vocab = 0;
  int hidden = 0;
  int inner = 0;  // the MLP's width
  int layers = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int max_positions = 0;  // with what linear or YaRN scaling adds
  float eps = 0;
  bool tied_embeddings = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  /// For each layer, how many positions a token attends to, its own included; 0 means all.
  std::vector<int> windows;
  /// Radians per position for each of a head's `head_dim / 2` pairs.
  std::vector<float> rope_frequencies;
  /// Multiplies RoPE's cosines and sines.
  float rope_scale = 1;
  std::vector<int> eos_token_ids;
};

/// Reads `config.json` and, if it is there, `generation_config.json`. Throws `InputError` for a model
/// that would not compute what transformers computes.
ModelConfig read_config(const std::filesystem::path& folder);

/// The same for the content of a `config.json` alone.
ModelConfig parse_config(const JsonValue& json);

/// The configuration of a well-known model, for use with random weights.
std::optional<ModelConfig> named_shape(std::string_view name);
std::vector<std::string> shape_names();

}  // namespace vdcores
