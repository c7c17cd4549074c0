// All the loops, for a file that defines an instruction set: see vectors.h and target.h.
#pragma once

#include "ops/simd/attention_loops.h"
#include "ops/simd/packed_loops.h"
#include "ops/simd/product_loops.h"

namespace vdcores::simd {

template <class Set>
constexpr Kernels kernels_for(const char* name) {
  return {name,
          !Set::kMultipliesBf16,
          &ProductLoops<Set>::multiply,
          &PackedLoops<Set>::multiply,
          &PackedLoops<Set>::expand,
          &AttentionLoops<Set>::attend};
}

}  // namespace vdcores::simd
