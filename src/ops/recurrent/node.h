#pragma once

#include "ops/recurrent/shape.h"

namespace vdcores::ir {

/// Gated DeltaNet between its products. Its inputs are the values of `DeltaOperands`, in their order.
struct DeltaRule {
  static constexpr auto kName = "delta_rule";
  enum Place : uint8_t { kInputs, kBlocks, kGates, kTaps, kConstants };
  delta::Shape shape;
  float eps = 0;
};

}  // namespace vdcores::ir
