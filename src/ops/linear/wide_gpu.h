// A wide product on tensor cores. Each warp has 16 weight rows, which go through its registers; the
// tensor cores read x where it lies. The next weights are loaded while a product runs.
#pragma once

#include "ops/linear/linear.h"
#include "runtime/cuda/compute_core.h"
#include "runtime/cuda/ptx/warpgroup.h"

namespace vdcores::gpu {

constexpr int kWideTileRows = kComputeWarps * kWeightGroup;
constexpr int kWideChunkCols = 64;
constexpr int kStepCols = 16;  // of one MMA

/// Stores a warp's sums. Neighbouring weight rows lie in lanes four apart, which trade one value so
/// that each has a pair.
template <int Rows>
VD_DEVICE void store_wide(float (&sums)[Rows / 8][4], bool gate, const Sink& y) {
  const int rows = y.rows(), cols = y.cols();
  const bool is_odd = lane_index() / 4 % 2 != 0;
  VD_UNROLL
  for (int index = 0; index < Rows / 8; ++index) {
    float (&block)[4] = sums[index];
    if (gate) block[0] = silu(block[0]) * block[2], block[1] = silu(block[1]) * block[3];
    VD_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const float even_row = block[i], odd_row = block[i + 1];
      const float traded = shuffle_xor(is_odd ? even_row : odd_row, 4);
      block[i] = is_odd ? traded : even_row;
      block[i + 1] = is_odd ? odd_row : traded;
    }
  }
  y.write([&](const Writer& writer) {
    // These are made inside the loop over the stores, or all that follows from them is hoisted and spilled.
    ptx::warpgroup_fence(sums);
    const int first_row = lane_index() % 4 * 2 + lane_index() / 4 % 2;
    const int first_col = Core::warp() * (gate ? kGateRun : kWeightGroup) + lane_index() / 8 * 2;
    const bool has_first = first_col < cols, has_second = !gate && first_col + kGateRun < cols;
    VD_UNROLL
    for (int block = 0; block < Rows / 8; ++block) {
      const int row = first_row + 8 * block;
      if (row < rows && has_first) writer.put_pair(row, first_col, {sums[block][0], sums[block][1]});
      if (row < rows && has_second)
        writer.put_pair(row, first_col + kGateRun, {sums[block][2], sums[block][3]});
    }
  });
}

/// Starts `Steps` products. `finish_steps` must follow before anything touches their operands.
template <int Rows, int Steps>
VD_DEVICE void start_steps(float (&sums)[Rows / 8][4], const ptx::Quad* weights, const bf16* x) {
  ptx::warpgroup_fence(sums);
  ptx::warpgroup_begin();
  VD_UNROLL
  for (int step = 0; step < Steps; ++step)
    ptx::warpgroup_multiply_add<Rows>(sums, weights[step], x + step * kStepCols * Rows, Rows * kUnitBytes,
                                      8 * kUnitBytes);
  ptx::warpgroup_commit();
}

template <int Blocks>
VD_DEVICE void finish_steps(float (&sums)[Blocks][4]) {
  ptx::warpgroup_wait<0>();
  ptx::warpgroup_fence(sums);
}

template <int Rows>
VD_DEVICE void multiply_wide(Core::Stream<bf16>& weights, Core::Stream<bf16>& x, bool gate, const Sink& y) {
  constexpr int kSteps = kWideChunkCols / kStepCols;
  // A warp without weight rows repeats the last, because its warpgroup needs it.
  const int group = lesser(Core::warp(), (weights.rows() - 1) / kWeightGroup);
  const int my_row = group * kWeightGroup * kWideChunkCols + lane_index() * 8;
  const auto take_weights = [&](ptx::Quad(&fragments)[kSteps]) {
    const bf16* mine = weights.front() + my_row;
    VD_UNROLL
    for (int step = 0; step < kSteps; ++step)
      fragments[step] = ptx::load_matrices(mine + step * kStepCols * kWeightGroup);
    weights.pop();
  };

  const bool x_needs_fence = !x.comes_in_bulk();
  const auto take_x = [&] {
    const bf16* chunk = x.front();
    if (x_needs_fence) ptx::fence_async_shared();
    return chunk;
  };

  float sums[Rows / 8][4] = {};
  ptx::Quad now[kSteps], next[kSteps] = {};
  take_weights(now);
  const bf16* x_chunk = take_x();
  const int x_chunk_cols = x.chunk_cols();
  int left = weights.cols();
  VD_NO_UNROLL
  for (int x_left = x_chunk_cols; left >= kWideChunkCols;) {
    start_steps<Rows, kSteps>(sums, now, x_chunk);
    left -= kWideChunkCols;
    if (left > 0) take_weights(next);
    finish_steps(sums);
    VD_UNROLL
    for (int step = 0; step < kSteps; ++step) now[step] = next[step];
    x_chunk += kWideChunkCols * Rows;
    if ((x_left -= kWideChunkCols) > 0 || left == 0) continue;
    x.pop();
    x_chunk = take_x();
    x_left = x_chunk_cols;
  }
  VD_UNROLL
  for (int step = 0; step < kSteps - 1; ++step) {
    if (step * kStepCols >= left) continue;
    start_steps<Rows, 1>(sums, now + step, x_chunk + step * kStepCols * Rows);
    finish_steps(sums);
  }
  x.skip_rest();
  store_wide<Rows>(sums, gate, y);
}

}  // namespace vdcores::gpu
