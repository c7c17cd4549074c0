#include "ops/linear/cpu_product.h"

#include <algorithm>

#include "ops/formats/storage.h"
#include "ops/linear/linear.h"
#include "ops/simd/staging.h"

namespace vdcores::cpu {

static_assert(kWeightGroup == simd::kGroupRows);

Product::Product(const Weights& weights, const Tile<bf16>& x, const Tile<bf16>& gain,
                 const simd::Kernels& kernels, Rows rows)
    : pitch_(ceil_div(weights.tiles.rows, 1 << weights.tiles.group_shift) * kWeightGroup) {
  thread_local simd::Workspace staged, expanded, results;
  auto* sums = results.get<float>(size_t{1} * x.rows * (pitch_ + 1));
  float* squares = sums + x.rows * pitch_;
  std::fill_n(squares, x.rows, 0);

  // A few rows meet packed weights in registers. For more, it pays to turn each tile into bf16 first.
  const FormatInfo format = FormatInfo::of(weights.format);
  const bool are_few = rows == Rows::kAsGiven && x.rows <= simd::kMostUnpackingRows;
  const bool in_registers = are_few && !format.is_plain();
  // Many rows take k in slices, so that a group's slice stays in the first cache and x's in the second.
  constexpr int kBlockUnits = formats::kBlockCols / simd::kUnitCols,
                kMostSliceUnits = (24 << 10) / simd::kGroupUnitBytes;
  const int all_units = x.cols / simd::kUnitCols, step = format.is_plain() ? 1 : kBlockUnits;
  const int slices = are_few ? 1 : ceil_div(all_units, kMostSliceUnits);
  for (int slice = 0; slice < slices; ++slice) {
    const Span units = Span{0, ceil_div(all_units, step)}.part(slice, slices).scaled(step).clipped(all_units);
    const simd::Multiplication job{
        .x = simd::stage_rows(kernels.needs_widening && !in_registers, x, units, staged,
                              gain.rows > 0 ? gain.at(0, 0) : nullptr, squares),
        .weights = weights.tiles.data + units.begin * format.block_bytes / kBlockUnits,
        .groups = pitch_ / kWeightGroup,
        .group_pitch = weights.tiles.pitch,
        .sums = sums,
        .sums_pitch = pitch_,
        .accumulates = slice > 0};
    if (format.is_plain()) {
      kernels.multiply(job);
    } else if (in_registers) {
      const size_t floats = size_t{1} * x.rows * round_up(x.cols, formats::kBlockCols);
      kernels.multiply_packed(weights.format, job, expanded.get<std::byte>(floats * sizeof(float)));
    } else {
      auto* tile = expanded.get<std::byte>(size_t{1} * round_up(units.size, step) * simd::kGroupUnitBytes);
      for (int group = 0; group < job.groups; ++group) {
        kernels.expand(weights.format, job.weights + ptrdiff_t{group} * job.group_pitch, units.size, tile);
        kernels.multiply({job.x, tile, 1, 0, sums + group * kWeightGroup, pitch_, job.accumulates});
      }
    }
  }
  for (int col = 0; format.has_row_factor && col < pitch_; ++col) {
    const float factor = formats::row_factor(
        weights.factors.data + ptrdiff_t{col / kWeightGroup} * weights.factors.pitch, col % kWeightGroup);
    for (int row = 0; row < x.rows; ++row) sums[row * pitch_ + col] *= factor;
  }
  sums_ = sums;
  squares_ = squares;
}

}  // namespace vdcores::cpu
