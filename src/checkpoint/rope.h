#pragma once

#include <optional>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/json_value.h"

namespace vdcores {

struct RopeSettings {
  std::vector<float> frequencies;
  float scale = 1;
  int max_positions = 0;  // with what the scaling adds
  std::optional<ModelConfig::LongContext> long_context;
};

/// From a `config.json` that has its family's defaults.
RopeSettings read_rope(const JsonValue& json, int head_dim, bool is_sliding = false);

}  // namespace vdcores
