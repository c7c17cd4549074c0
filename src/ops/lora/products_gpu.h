// An adapter's two products on tensor cores. The rows of x are the MMA's rows, so a lane ends with
// neighbouring columns of one row, and every eight columns may belong to another part.
#pragma once

#include "ops/linear/epilogue.h"
#include "ops/lora/records.h"
#include "runtime/cuda/compute_core.h"

namespace vdcores::lora {

/// A block of rows of x times one tile of A. The warps take turns along k.
class GpuDown {
  static constexpr int kStepCols = 16;
  static constexpr int kWarpSteps = kDownChunkCols / kStepCols / gpu::kComputeWarps;

 public:
  struct Scratch {
    float sums[gpu::kComputeWarps][kBlockRows][kRankTile];
  };

  VD_DEVICE GpuDown(gpu::Core& core, gpu::Core::Stream<bf16>& matrix, gpu::Core::Stream<bf16>& x)
      : scratch_(*core.scratch<Scratch>()) {
    const int lane = gpu::lane_index(), warp = gpu::Core::uniform_warp();
    float low[4] = {}, high[4] = {};
    VD_NO_UNROLL
    while (matrix.has_next()) {
      const Tile<bf16> factors = matrix.next(), inputs = x.next();
      VD_UNROLL
      for (int step = 0; step < kWarpSteps; ++step) {
        const int col = (step * gpu::kComputeWarps + warp) * kStepCols;
        if (col >= factors.cols) break;
        const ptx::Quad b = ptx::load_matrices(factors.at(0, col) + lane * 8);
        const ptx::Quad a = ptx::load_matrices(inputs.at(lane % kBlockRows, col + lane / 16 * 8));
        ptx::multiply_add(low, a, b.x, b.z);
        ptx::multiply_add(high, a, b.y, b.w);
      }
    }
    // Their slots can be refilled while the warps add up.
    matrix.skip_rest();
    x.skip_rest();
    VD_UNROLL
    for (int half = 0; half < 2; ++half) {
      Pair* to = reinterpret_cast<Pair*>(scratch_.sums[warp][lane / 4 + half * 8]) + lane % 4;
      to[0] = {low[2 * half], low[2 * half + 1]};
      to[4] = {high[2 * half], high[2 * half + 1]};
    }
    core.sync();
  }

  /// Ranks `rank` and `rank + 1` of a row.
  VD_DEVICE Pair pair(int row, int rank) const {
    Pair total{0, 0};
    VD_UNROLL
    for (const auto& sums : scratch_.sums) total = total + load_pair(&sums[row][rank]);
    return total;
  }

 private:
  Scratch& scratch_;
};

/// A base product and what the adapters add to it, in up to `kUpChunkCols` columns of up to `Rows` rows.
/// A warp has 16 columns.
template <int Rows>
class GpuUp {
  static_assert(kUpChunkCols == gpu::kComputeWarps * kWeightGroup);

 public:
  VD_DEVICE GpuUp(const PartMap& parts, Span cols, const Tile<float>& base)
      : col_(gpu::Core::uniform_warp() * kWeightGroup),
        rows_(col_ < cols.size ? base.rows : 0),
        part_(parts.part_of(cols.begin + col_ + gpu::lane_index() / 16 * 8)) {
    each_row([&](int half, int row) {
      const Pair low = base.pair(row, col_ + pair_col()), high = base.pair(row, col_ + pair_col() + 8);
      low_[2 * half] = low.first, low_[2 * half + 1] = low.second;
      high_[2 * half] = high.first, high_[2 * half + 1] = high.second;
    });
  }

  /// A lane has this row, and every eighth after it.
  VD_DEVICE static int first_row() { return gpu::lane_index() / 4; }

  /// Adds a chunk, which has these of the list's `tiles`.
  template <class Coefficients>
  VD_DEVICE void add(const Tile<bf16>& chunk, Span tiles, const Coefficients& coefficients) {
    if (rows_ == 0) return;
    const int lane = gpu::lane_index();
    const std::byte* mine = chunk.data + col_ * kRankTile * int{sizeof(bf16)} + lane * kUnitBytes;
    // For eight rows: the coefficients of the low columns' part, and then of the high ones'.
    const auto of_eight = [&](int tile, int first) {
      const ptx::Quad all =
          ptx::load_matrices(coefficients.of(tile, part_, first + lane % 8) + lane / 8 % 2 * 8);
      // Selects, because what another row's adapter left unwritten may be NaN.
      const bool uses = coefficients.uses(tile, first + lane / 4);
      return ptx::Quad{uses ? all.x : 0, uses ? all.y : 0, uses ? all.z : 0, uses ? all.w : 0};
    };
    const auto add_tile = [&](int tile) {
      const ptx::Quad b = ptx::load_matrices_transposed(mine + tile * chunk.pitch);
      const ptx::Quad upper = of_eight(tiles.begin + tile, 0),
                      lower = Rows > 8 ? of_eight(tiles.begin + tile, 8) : ptx::Quad{};
      ptx::multiply_add(low_, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
      ptx::multiply_add(high_, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
    };
    // Several at a time hide the latency of shared memory.
    constexpr int kAtOnce = 4;
    int tile = 0;
    VD_NO_UNROLL
    for (; tile + kAtOnce <= tiles.size; tile += kAtOnce) {
      VD_UNROLL
      for (int i = 0; i < kAtOnce; ++i) add_tile(tile + i);
    }
    VD_NO_UNROLL
    for (; tile < tiles.size; ++tile) add_tile(tile);
  }

  /// Writes the result from `y_col` on.
  template <class Gated>
  VD_DEVICE void finish(bool gate, Gated gated, const Sink& y, int y_col) const {
    const int first_col = y_col + (gate ? col_ / 2 : col_) + pair_col();
    each_row([&](int half, int row) {
      const Pair low{low_[2 * half], low_[2 * half + 1]}, high{high_[2 * half], high_[2 * half + 1]};
      const Pair first = gate ? gated(low, high) : low;
      y.write([&](const Writer& writer) {
        const Writer to = writer.from(first_col);
        to.put_pair(row, 0, first);
        if (!gate) to.put_pair(row, 8, high);
      });
    });
  }

 private:
  VD_DEVICE static int pair_col() { return gpu::lane_index() % 4 * 2; }

  template <class F>
  VD_DEVICE void each_row(F f) const {
    VD_UNROLL
    for (int half = 0; half * 8 < Rows; ++half)
      if (const int row = first_row() + half * 8; row < rows_) f(half, row);
  }

  int col_;
  int rows_;  // none in a warp that has no columns
  int part_;  // of the low eight columns in half of the lanes, and of the high ones in the others
  float low_[4] = {}, high_[4] = {};
};

}  // namespace vdcores::lora
