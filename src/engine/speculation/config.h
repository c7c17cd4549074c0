#pragma once

#include <string_view>

#include "vdcores/engine.h"

namespace vdcores {

/// From JSON with vLLM's keys, or from nothing. Throws `InputError` for a key that means nothing here.
SpeculativeConfig parse_speculative_config(std::string_view json);

}  // namespace vdcores
