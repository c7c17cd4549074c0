// Rounds a user's weights to a format that has groups, each to its nearest code and with no calibration.
#pragma once

#include <span>

#include "ops/formats/storage.h"

namespace vdcores::graph {

/// `values` are whole rows, and finite.
QuantizedRows round_by_groups(WeightFormat format, std::span<const bf16> values, int cols);

}  // namespace vdcores::graph
