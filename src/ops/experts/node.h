#pragma once

#include "ops/experts/gate.h"

namespace vdcores::ir {

/// add + the weighted sum of each row's chosen experts, which are gated MLPs of rms_norm(x, gain). The first
/// places are those of `Linear`, so the same passes fold a norm and an addend.
struct Experts {
  static constexpr auto kName = "experts";
  enum Place : uint8_t { kX, kGateUp, kGain, kGateUpBias, kAdd, kDown, kDownBias, kLogits, kScales, kPlaces };
  int chosen = 0;
  bool renormalize = true;
  float logit_scale = 1;
  experts::Gate gate;
  float eps = 0;
};

}  // namespace vdcores::ir
