// A wide product on tensor cores. Each warp has 16 weight rows, which go through its registers; the
// tensor cores read x where it lies. While one warpgroup waits for its product, the other loads.
#pragma once

#include "ops/linear/linear.h"
#include "runtime/cuda/compute_core.h"
#include "runtime/cuda/ptx/warpgroup.h"

namespace vdcores::gpu {

constexpr int kWideTileRows = kComputeWarps * kWeightGroup;
constexpr int kWideChunkCols = 64;

/// Stores a warp's sums. Neighbouring weight rows lie in lanes four apart, which trade one value so
/// that each has a pair.
template <int Rows>
VD_DEVICE void store_wide(float (&sums)[Rows / 8][4], bool gate, const Sink& y) {
  const int lane = lane_index(), rows = y.rows(), cols = y.cols();
  const bool is_odd = lane / 4 % 2 != 0;
  VD_UNROLL
  for (float (&block)[4] : sums) {
    if (gate) block[0] = silu(block[0]) * block[2], block[1] = silu(block[1]) * block[3];
    VD_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const float traded = shuffle_xor(is_odd ? block[i] : block[i + 1], 4);
      block[i] = is_odd ? traded : block[i];
      block[i + 1] = is_odd ? block[i + 1] : traded;
    }
  }
  const int first_row = lane % 4 * 2 + (is_odd ? 1 : 0);
  const int first_col = Core::warp() * (gate ? kGateRun : kWeightGroup) + lane / 8 * 2;
  y.write([&](const Writer& writer) {
    VD_NO_UNROLL
    for (int col = first_col; col < lesser(cols, first_col + (gate ? kGateRun : kWeightGroup));
         col += kGateRun) {
      VD_UNROLL
      for (int block = 0; block < Rows / 8; ++block) {
        const int row = first_row + 8 * block;
        const Pair values =
            col == first_col ? Pair{sums[block][0], sums[block][1]} : Pair{sums[block][2], sums[block][3]};
        if (row < rows) writer.put_pair(row, col, values);
      }
    }
  });
}

template <int Rows>
VD_DEVICE void multiply_wide(Core::Stream<bf16>& weights, Core::Stream<bf16>& x, bool gate, const Sink& y) {
  constexpr int kStepCols = 16, kSteps = kWideChunkCols / kStepCols;
  // A warp without weight rows repeats the last, because its warpgroup needs it.
  const int group = lesser(Core::warp(), (weights.rows() - 1) / kWeightGroup);
  const int my_row = group * kWeightGroup * kWideChunkCols + lane_index() * 8;

  float sums[Rows / 8][4] = {};
  VD_NO_UNROLL
  for (int left = weights.cols(), x_col = 0; left > 0; left -= kWideChunkCols) {
    const bf16* chunk = weights.front() + my_row;
    ptx::Quad fragments[kSteps];
    VD_UNROLL
    for (int step = 0; step < kSteps; ++step)
      fragments[step] = ptx::load_matrices(chunk + step * kStepCols * kWeightGroup);
    weights.pop();

    const bf16* x_chunk = x.front() + x_col * Rows;
    const auto multiply = [&](int first, int end) {
      ptx::warpgroup_fence(sums);
      ptx::warpgroup_begin();
      VD_UNROLL
      for (int step = first; step < end; ++step)
        ptx::warpgroup_multiply_add<Rows>(sums, fragments[step], x_chunk + step * kStepCols * Rows,
                                          Rows * kUnitBytes, 8 * kUnitBytes);
      ptx::warpgroup_commit();
      ptx::warpgroup_wait<0>();
      ptx::warpgroup_fence(sums);
    };
    if (left >= kWideChunkCols) {
      multiply(0, kSteps);
    } else {
      VD_UNROLL
      for (int step = 0; step < kSteps - 1; ++step)
        if (step * kStepCols < left) multiply(step, step + 1);
    }
    x_col += kWideChunkCols;
    if (x_col == x.chunk_cols()) x_col = 0, x.pop();
  }
  x.skip_rest();
  store_wide<Rows>(sums, gate, y);
}

}  // namespace vdcores::gpu
