// Weights rounded to bf16, as a dequantized checkpoint's would be.
#pragma once

#include "ops/formats/format.h"
#include "runtime/cuda/ptx/ptx.h"

namespace vdcores::formats {

/// This is exact.
template <class Scale>
VD_DEVICE uint32_t without_zero(uint32_t pair, const Scale& scale) {
  return ptx::multiply_add_pairs(pair, both_halves(0), pack_pair(-scale.zero(), -scale.zero()));
}

/// What a pair of patterns means, but for its row's factor.
template <class Format>
VD_DEVICE uint32_t in_bf16(uint32_t pair, const typename Format::Scale& scale) {
  if constexpr (Format::kShift > 0) pair = ptx::multiply_pairs(pair, both_halves(Format::kShift));
  if constexpr (Tiling<Format>::kHasGroups) {
    if constexpr (Format::kHasZero) pair = without_zero(pair, scale);
    const uint32_t high = pack_pair(scale.factor(), scale.factor());
    if constexpr (sizeof scale == 1) return ptx::multiply_pairs(pair, high);
    // A longer factor goes in two parts, so that only the weight is rounded.
    const float rest = scale.factor() - unpack_pair(high).first;
    pair = ptx::multiply_add_pairs(pair, high, ptx::multiply_pairs(pair, pack_pair(rest, rest)));
  }
  return pair;
}

}  // namespace vdcores::formats
