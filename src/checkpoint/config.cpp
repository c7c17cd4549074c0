#include "checkpoint/config.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/require.h"
#include "checkpoint/config_checks.h"
#include "checkpoint/input_file.h"
#include "checkpoint/json_value.h"
#include "models/rope.h"

namespace vdcores {
namespace {

// Far above any real model, and low enough that no product of widths overflows.
constexpr int kMostWidth = 1 << 24;
constexpr int kMostCount = 1 << 12;
constexpr int kMostInt = std::numeric_limits<int>::max();

enum class Bias : uint8_t { kNone, kQkv, kStatedForAttention, kStated };
enum class Window : uint8_t { kNever, kAllLayers, kUpperLayersIfEnabled };

/// How transformers reads one `model_type`, with its values for keys that are left out.
struct Family {
  std::string_view name;
  Bias bias;
  Window window;
  int max_positions;
  int kv_heads = 0;  // 0: as many as query heads
  int head_dim = 0;  // 0: hidden / heads
};

constexpr std::array kFamilies = {
    Family{"llama", Bias::kStated, Window::kNever, 2048},
    Family{"mistral", Bias::kNone, Window::kAllLayers, 131072, 8},
    Family{"qwen2", Bias::kQkv, Window::kUpperLayersIfEnabled, 32768, 32},
    Family{"qwen3", Bias::kStatedForAttention, Window::kUpperLayersIfEnabled, 32768, 32, 128},
};

int count(const JsonValue& value, int most) { return static_cast<int>(value.integer(1, most)); }

int count_or(const JsonValue& value, int most, int fallback) { return value ? count(value, most) : fallback; }

const Family& find_family(const JsonValue& model_type) {
  const std::string name = model_type ? model_type.string() : "";
  std::string supported;
  for (const Family& family : kFamilies) {
    if (family.name == name) return family;
    supported += fmt::format("{}{}", supported.empty() ? "" : ", ", family.name);
  }
  model_type.reject("the supported types are " + supported);
}

void refuse_other_computations(const JsonValue& json) {
  if (const JsonValue quantization = json["quantization_config"]) {
    const JsonValue method = quantization["quant_method"];
    (method ? method : quantization).reject("quantized checkpoints are not supported");
  }
  if (json["quantization"]) json["quantization"].reject("quantized checkpoints are not supported");
  for (const char* key : {"num_experts", "num_local_experts", "n_routed_experts"}) {
    if (json[key] && json[key].number() > 1) json[key].reject("mixtures of experts are not supported");
  }
  const JsonValue activation = json["hidden_act"];
  if (activation && activation.string() != "silu" && activation.string() != "swish") {
    activation.reject("only silu is supported");
  }
}

void read_heads(const JsonValue& json, const Family& family, ModelConfig& config) {
  config.heads = count(json["num_attention_heads"], kMostCount);
  const JsonValue kv_heads = json["num_key_value_heads"];
  const bool family_decides = kv_heads.is_missing() && family.kv_heads != 0;
  config.kv_heads = count_or(kv_heads, kMostCount, family_decides ? family.kv_heads : config.heads);
  if (config.heads % config.kv_heads != 0) {
    kv_heads.reject(fmt::format("it must divide num_attention_heads, which is {}", config.heads));
  }

  const JsonValue head_dim = json["head_dim"];
  config.head_dim =
      count_or(head_dim, kMostCount, family.head_dim != 0 ? family.head_dim : config.hidden / config.heads);
  if (config.head_dim == 0 || config.head_dim % 2 != 0 || config.head_dim > kMostCount) {
    head_dim.reject(
        fmt::format("a head's size must be even and from 2 to {}, not {}", kMostCount, config.head_dim));
  }
}

void read_biases(const JsonValue& json, const Family& family, ModelConfig& config) {
  const bool stated = family.bias == Bias::kStated || family.bias == Bias::kStatedForAttention;
  config.output_bias = stated && json["attention_bias"].boolean_or(false);
  config.qkv_bias = config.output_bias || family.bias == Bias::kQkv;
  config.mlp_bias = family.bias == Bias::kStated && json["mlp_bias"].boolean_or(false);
}

std::vector<int> read_windows(const JsonValue& json, const Family& family, int layers) {
  constexpr int kDefaultWindow = 4096;
  constexpr int kDefaultFullLayers = 28;
  std::vector<int> windows(layers, 0);
  if (family.window == Window::kNever) return windows;

  // The one key whose null differs from its absence: null turns the window off.
  const JsonValue size = json["sliding_window"];
  const bool enabled = family.window == Window::kAllLayers || json["use_sliding_window"].boolean_or(false);
  const int window = enabled ? count_or(size, kMostInt, size.is_missing() ? kDefaultWindow : 0) : 0;

  if (const JsonValue layer_types = json["layer_types"]) {
    const std::vector<JsonValue> types = layer_types.items();
    if (std::ssize(types) != layers) {
      layer_types.reject(fmt::format("it has {} entries for {} layers", types.size(), layers));
    }
    for (int layer = 0; layer < layers; ++layer) {
      const std::string type = types[layer].string();
      if (type == "full_attention" || type == "attention") continue;
      if (type != "sliding_attention") types[layer].reject("it must be full_attention or sliding_attention");
      if (window == 0) types[layer].reject("no sliding window is in use");
      windows[layer] = window;
    }
    return windows;
  }

  int64_t full_layers = 0;
  if (family.window == Window::kUpperLayersIfEnabled) {
    const JsonValue stated = json["max_window_layers"];
    full_layers = stated ? stated.integer(0, kMostInt) : kDefaultFullLayers;
  }
  std::fill(windows.begin() + std::min<int64_t>(full_layers, layers), windows.end(), window);
  return windows;
}

void add_eos_tokens(const JsonValue& json, ModelConfig& config) {
  const JsonValue stated = json["eos_token_id"];
  if (!stated) return;
  for (const JsonValue& item : stated.is_list() ? stated.items() : std::vector{stated}) {
    const auto id = static_cast<int>(item.integer(-1, kMostInt));
    const bool can_be_drawn = 0 <= id && id < config.vocab;
    if (can_be_drawn && std::ranges::count(config.eos_token_ids, id) == 0) config.eos_token_ids.push_back(id);
  }
}

}  // namespace

ModelConfig parse_config(const JsonValue& json) {
  const Family& family = find_family(json["model_type"]);
  refuse_unless_plain_causal_model(json);
  refuse_other_computations(json);

  ModelConfig config;
  config.family = family.name;
  config.vocab = count(json["vocab_size"], kMostWidth);
  config.hidden = count(json["hidden_size"], kMostWidth);
  config.inner = count(json["intermediate_size"], kMostWidth);
  config.layers = count(json["num_hidden_layers"], kMostCount);
  config.max_positions = count_or(json["max_position_embeddings"], kMostInt, family.max_positions);
  config.eps = static_cast<float>(json["rms_norm_eps"].positive_number_or(1e-6));
  config.tied_embeddings = json["tie_word_embeddings"].boolean_or(false);
  config.windows = read_windows(json, family, config.layers);
  read_heads(json, family, config);
  read_biases(json, family, config);
  read_rope(json, config);
  add_eos_tokens(json, config);
  return config;
}

ModelConfig read_config(const std::filesystem::path& folder) {
  if (!is_listed(folder / "config.json")) {
    require(!is_listed(folder / "adapter_config.json"), "{}: holds a LoRA adapter, not a model",
            folder.string());
    refuse("{}: has no config.json; a model is a Hugging Face folder with safetensors weights, not GGUF",
           folder.string());
  }
  ModelConfig config = parse_config(JsonValue::read(folder / "config.json"));
  if (const auto generation = folder / "generation_config.json"; is_listed(generation)) {
    add_eos_tokens(JsonValue::read(generation), config);
  }
  return config;
}

}  // namespace vdcores
