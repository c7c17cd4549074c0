// For products whose MMAs take a format's patterns as they are, so that no weight is rounded.
#pragma once

#include "ops/formats/format.h"
#include "runtime/cuda/ptx/ptx.h"

namespace vdcores::gpu {

VD_DEVICE ptx::Quad times(ptx::Quad a, ptx::Quad b) {
  return {ptx::multiply_pairs(a.x, b.x), ptx::multiply_pairs(a.y, b.y), ptx::multiply_pairs(a.z, b.z),
          ptx::multiply_pairs(a.w, b.w)};
}

/// Two to the `Power` in every place.
template <int Power>
VD_DEVICE ptx::Quad powers_of_two() {
  constexpr uint32_t kPair = both_halves(Power);
  return {kPair, kPair, kPair, kPair};
}

/// Times two to the `Power`.
template <int Power>
VD_DEVICE ptx::Quad raised(ptx::Quad pairs) {
  return Power == 0 ? pairs : times(pairs, powers_of_two<Power>());
}

/// x makes up this much of a format's shift, so that no product underflows.
template <class Format>
constexpr int kBoostOf = Format::kShift > 0 ? 60 : 0;

/// What a group adds to a result, from the sums of its patterns times x and of x alone.
template <bool HasZero, class Scale>
VD_DEVICE float scaled_sum(float products, float of_x, const Scale& scale) {
  if constexpr (HasZero) products -= scale.zero() * of_x;
  return products * scale.factor();
}

}  // namespace vdcores::gpu
