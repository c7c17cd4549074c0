#pragma once

#include "checkpoint/config.h"
#include "checkpoint/json_value.h"

namespace vdcores {

/// Sets `rope_frequencies` and `rope_scale` from a `config.json`, and raises `max_positions` to what the
/// scaling reaches. `head_dim` and `max_positions` must be set.
void read_rope(const JsonValue& json, ModelConfig& config);

}  // namespace vdcores
