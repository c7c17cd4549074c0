#include "checkpoint/config.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <utility>

#include "base/require.h"
#include "checkpoint/config_checks.h"
#include "checkpoint/input_file.h"
#include "checkpoint/json_value.h"
#include "checkpoint/rope.h"
#include "models/families/families.h"

namespace vdcores {
namespace {

// Far above any real model, and low enough that no product of widths overflows.
constexpr int kMostWidth = 1 << 24;
constexpr int kMostCount = 1 << 12;
constexpr int kMostInt = std::numeric_limits<int>::max();

int count(const JsonValue& value, int most) { return static_cast<int>(value.integer(1, most)); }

int count_or(const JsonValue& value, int most, int fallback) { return value ? count(value, most) : fallback; }

/// What is not stated stays as it is.
void read_heads(const JsonValue& kv_heads, const JsonValue& head_dim, graph::Config& config) {
  config.kv_heads = count_or(kv_heads, kMostCount, config.kv_heads);
  if (config.heads % config.kv_heads != 0) {
    kv_heads.reject(fmt::format("it must divide num_attention_heads, which is {}", config.heads));
  }

  config.head_dim = count_or(head_dim, kMostCount, config.head_dim);
  if (config.head_dim == 0 || config.head_dim % 2 != 0 || config.head_dim > kMostCount) {
    head_dim.reject(
        fmt::format("a head's size must be even and from 2 to {}, not {}", kMostCount, config.head_dim));
  }
}

/// Of `per_layer_config`, whose keys are numbers with or without leading zeros.
int layer_index(const std::string& key, const JsonValue& settings, int layers) {
  int index = -1;
  const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), index);
  if (error != std::errc{} || *end != '\0' || index < 0 || index >= layers)
    settings.reject(fmt::format("the layers are 0 to {}", layers - 1));
  return index;
}

void check_layer_settings(const JsonValue& json, int layers) {
  const JsonValue all = json["per_layer_config"];
  if (!all || all.members().empty()) return;
  if (json.defaults()["per_layer_config"].is_missing())
    all.reject("this family takes no settings that differ between layers");
  for (const auto& [layer, settings] : all.members()) {
    layer_index(layer, settings, layers);
    for (const auto& [key, value] : settings.members())
      if (key != "head_dim" && key != "num_key_value_heads")
        value.reject("only head_dim and num_key_value_heads may differ between layers");
  }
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

bool graph::Config::has(const std::string& key) const { return static_cast<bool>((*json)[key]); }

bool graph::Config::flag(const std::string& key, bool fallback) const {
  return (*json)[key].boolean_or(fallback);
}

int graph::Config::integer(const std::string& key, std::optional<int> fallback) const {
  return fallback && !has(key) ? *fallback : static_cast<int>((*json)[key].integer(0, kMostInt));
}

float graph::Config::number(const std::string& key, std::optional<float> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const double value = (*json)[key].number();
  if (std::abs(value) > std::numeric_limits<float>::max()) reject(key, "it must be finite as a float");
  return static_cast<float>(value);
}

std::string graph::Config::text(const std::string& key, const std::optional<std::string>& fallback) const {
  return fallback && !has(key) ? *fallback : (*json)[key].string();
}

std::vector<std::string> graph::Config::texts(const std::string& key) const {
  std::vector<std::string> all;
  if (has(key))
    for (const JsonValue& item : (*json)[key].items()) all.push_back(item.string());
  return all;
}

graph::Config graph::Config::of_layer(int index, bool is_sliding) const {
  Config layer = *this;
  if (const JsonValue all = (*json)["per_layer_config"]) {
    for (const auto& [key, settings] : all.members())
      if (layer_index(key, settings, layers) == index)
        read_heads(settings["num_key_value_heads"], settings["head_dim"], layer);
  } else if (!is_sliding && json->defaults()["global_head_dim"]) {  // the older spelling
    read_heads((*json)[flag("attention_k_eq_v") ? "num_global_key_value_heads" : "num_key_value_heads"],
               (*json)["global_head_dim"], layer);
  }
  RopeSettings rope = read_rope(*json, layer.head_dim, is_sliding);
  layer.rope_frequencies = std::move(rope.frequencies);
  layer.rope_scale = rope.scale;
  return layer;
}

bool ModelConfig::extend_context(int positions) {
  if (!long_context || positions <= max_positions) return false;
  rope_frequencies = long_context->rope_frequencies;
  max_positions = long_context->max_positions;
  query_growth = long_context->query_growth;
  return true;
}

void graph::Config::reject(const std::string& key, const std::string& objection) const {
  (*json)[key].reject(objection);
}

ModelConfig parse_config(const JsonValue& stated, bool is_draft) {
  ModelConfig config;
  config.family = graph::family_of(stated);
  const bool is_multimodal = config.is_multimodal =
      stated["model_type"].string() != config.family->model_type;
  const JsonValue text = is_multimodal ? stated["text_config"] : stated;
  if (!text.is_object()) text.reject("it must be an object");
  config.json = std::make_shared<const JsonValue>(text.with_defaults(config.family->defaults));
  const JsonValue& json = *config.json;
  if (!is_draft) refuse_unless_plain_causal_model(json, is_multimodal);
  if (is_multimodal) refuse_unless_plain_causal_model(stated, is_multimodal);

  config.vocab = count(json["vocab_size"], kMostWidth);
  config.hidden = count(json["hidden_size"], kMostWidth);
  const bool has_only_experts = !json["intermediate_size"] && json["moe_intermediate_size"];
  config.inner = count(json[has_only_experts ? "moe_intermediate_size" : "intermediate_size"], kMostWidth);
  config.layers = count(json["num_hidden_layers"], kMostCount);
  config.eps = static_cast<float>(json["rms_norm_eps"].positive_number_or(1e-6));
  // A stored head wins over either claim.
  const JsonValue outer = stated.with_defaults(is_multimodal ? config.family->multimodal_defaults : "{}");
  config.tied_embeddings =
      json["tie_word_embeddings"].boolean_or(false) ||
      outer["tie_word_embeddings"].boolean_or(outer.defaults()["tie_word_embeddings"].boolean_or(false));
  config.kv_heads = config.heads = count(json["num_attention_heads"], kMostCount);
  config.head_dim = config.hidden / config.heads;
  read_heads(json["num_key_value_heads"], json["head_dim"], config);
  check_layer_settings(json, config.layers);

  RopeSettings rope = read_rope(json, config.head_dim);
  config.rope_frequencies = std::move(rope.frequencies);
  config.rope_scale = rope.scale;
  config.max_positions = rope.max_positions;
  config.long_context = std::move(rope.long_context);
  add_eos_tokens(stated, config);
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
