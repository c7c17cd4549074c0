#include "ops/linear/cpu_product.h"

#include <algorithm>

#include "ops/linear/linear.h"
#include "ops/simd/staging.h"

namespace vdcores::cpu {

static_assert(kWeightGroup == simd::kGroupRows);

Product::Product(const Tile<bf16>& weights, const Tile<bf16>& x, const Tile<bf16>& gain,
                 const simd::Kernels& kernels)
    : pitch_(round_up(weights.rows, kWeightGroup)) {
  thread_local simd::Workspace staged, results;
  auto* sums = results.get<float>(size_t{1} * x.rows * (pitch_ + 1));
  float* squares = sums + x.rows * pitch_;
  std::fill_n(squares, x.rows, 0);

  // Many rows take k in slices, so that a group's slice stays in the first cache and x's in the second.
  constexpr int kMostSliceUnits = (24 << 10) / simd::kGroupUnitBytes;
  const Span all_units{0, x.cols / simd::kUnitCols};
  const int slices = x.rows > kNarrowRows ? ceil_div(all_units.size, kMostSliceUnits) : 1;
  for (int slice = 0; slice < slices; ++slice) {
    const Span units = all_units.part(slice, slices);
    kernels.multiply(
        {.x = simd::stage_rows(kernels, x, units, staged, gain.rows > 0 ? gain.at(0, 0) : nullptr, squares),
         .weights = weights.data + units.begin * simd::kGroupUnitBytes,
         .groups = pitch_ / kWeightGroup,
         .group_pitch = weights.pitch,
         .sums = sums,
         .sums_pitch = pitch_,
         .accumulates = slice > 0});
  }
  sums_ = sums;
  squares_ = squares;
}

}  // namespace vdcores::cpu
