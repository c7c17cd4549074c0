// Rounds a user's weights to a format of four bits, each to its nearest code and with no calibration.
#pragma once

#include <span>

#include "ops/formats/storage.h"

namespace vdcores::graph {

/// `values` are whole rows, and finite. `format` is int4, mxfp4 or nvfp4.
QuantizedRows round_to_four_bits(WeightFormat format, std::span<const bf16> values, int cols);

}  // namespace vdcores::graph
