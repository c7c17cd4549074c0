#include "checkpoint/config.h"

#include <algorithm>
#include <cmath>
#include <limits>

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

void read_heads(const JsonValue& json, ModelConfig& config) {
  config.heads = count(json["num_attention_heads"], kMostCount);
  const JsonValue kv_heads = json["num_key_value_heads"];
  config.kv_heads = count_or(kv_heads, kMostCount, config.heads);
  if (config.heads % config.kv_heads != 0) {
    kv_heads.reject(fmt::format("it must divide num_attention_heads, which is {}", config.heads));
  }

  const JsonValue head_dim = json["head_dim"];
  config.head_dim = count_or(head_dim, kMostCount, config.hidden / config.heads);
  if (config.head_dim == 0 || config.head_dim % 2 != 0 || config.head_dim > kMostCount) {
    head_dim.reject(
        fmt::format("a head's size must be even and from 2 to {}, not {}", kMostCount, config.head_dim));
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

void graph::Config::reject(const std::string& key, const std::string& objection) const {
  (*json)[key].reject(objection);
}

ModelConfig parse_config(const JsonValue& stated) {
  constexpr int kUsualPositions = 2048;
  ModelConfig config;
  config.family = graph::family_of(stated["model_type"]);
  config.json = std::make_shared<const JsonValue>(stated.with_defaults(config.family->defaults));
  const JsonValue& json = *config.json;
  refuse_unless_plain_causal_model(json);

  config.vocab = count(json["vocab_size"], kMostWidth);
  config.hidden = count(json["hidden_size"], kMostWidth);
  config.inner = count(json["intermediate_size"], kMostWidth);
  config.layers = count(json["num_hidden_layers"], kMostCount);
  config.max_positions = count_or(json["max_position_embeddings"], kMostInt, kUsualPositions);
  config.eps = static_cast<float>(json["rms_norm_eps"].positive_number_or(1e-6));
  config.tied_embeddings = json["tie_word_embeddings"].boolean_or(false);
  read_heads(json, config);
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
