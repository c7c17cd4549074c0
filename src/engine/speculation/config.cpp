#include "engine/speculation/config.h"

#include <climits>

#include "checkpoint/json_value.h"

namespace vdcores {

SpeculativeConfig parse_speculative_config(std::string_view json) {
  SpeculativeConfig config;
  if (json.empty()) return config;
  for (const auto& [key, value] : JsonValue::parse(json, "speculative_config").members()) {
    if (!value) continue;
    if (key == "method") {
      config.method = value.string();
    } else if (key == "model") {
      config.model = value.string();
    } else if (key == "num_speculative_tokens") {
      config.num_speculative_tokens = static_cast<int>(value.integer(1, kMaxSpeculativeTokens));
    } else if (key == "prompt_lookup_min" || key == "prompt_lookup_max") {
      (key.ends_with("min") ? config.prompt_lookup_min : config.prompt_lookup_max) =
          static_cast<int>(value.integer(1, INT_MAX));
    } else {
      value.reject(
          "the keys are method, model, num_speculative_tokens, prompt_lookup_min and prompt_lookup_max");
    }
  }
  return config;
}

}  // namespace vdcores
