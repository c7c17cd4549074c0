// The product of up to four weight tiles with up to eight rows, on tensor cores.
//
// Weight rows are the MMA's 16 rows, and the rows of x its 8 columns. With fewer than 8 rows, the
// spare columns hold other ranges of k, so that x is read from shared memory only once: column n has
// row n % Rows of "strand" n / Rows, and an MMA with one strand's weights is right in that strand's
// columns.
//
// A pair of warps takes a chunk, and a pair stays with one tile. After a stall that drains the ring
// far faster than all eight warps taking every chunk would.
#pragma once

#include "ops/linear/linear.h"
#include "runtime/cuda/compute_core.h"

namespace vdcores::gpu {

constexpr int kNarrowChunkCols = 512;
constexpr int kNarrowTiles = 4;

template <int Rows>
class NarrowProduct {
  static constexpr int kWarpsPerTeam = 2;
  static constexpr int kTeams = kComputeWarps / kWarpsPerTeam;
  static constexpr int kWarpCols = kNarrowChunkCols / kWarpsPerTeam;
  static constexpr int kUnitCols = kUnitBytes / sizeof(bf16);
  static constexpr int kWarpUnits = kWarpCols / kUnitCols;
  static constexpr int kStrands = 8 / Rows;
  static constexpr int kChains = greater(kStrands, 4);  // independent sums, which hide the MMA's latency

 public:
  struct Scratch {
    float sums[kComputeWarps][Rows][kWeightGroup];
    float squares[kComputeWarps][Rows];
  };

  VD_DEVICE NarrowProduct(Core& core, Core::Stream<bf16>& weights, Core::Stream<bf16>& x,
                          const Held<bf16>& gain)
      : scratch_(*core.scratch<Scratch>()), tiles_(ceil_div(weights.rows(), kWeightGroup)) {
    const int team = Core::warp() / kWarpsPerTeam, half = Core::warp() % kWarpsPerTeam;
    const int cols = weights.cols(), x_chunk_cols = x.chunk_cols();
    const bf16* gains = gain ? gain.values() : nullptr;
    // Chunks go down the tiles, then along k.
    const int stride = (tiles_ == 1 ? kTeams : tiles_ == 2 ? kTeams / 2 : 1) * kNarrowChunkCols;
    int chunk_col = (tiles_ == 1 ? team : tiles_ == 2 ? team / 2 : 0) * kNarrowChunkCols, x_col = 0;

    Sums sums;
    weights.deal<kWarpsPerTeam>(teams(), [&](int /*index*/, const bf16* chunk, auto release) {
      // The weights wait in registers for x, and their slot is refilled meanwhile.
      const int chunk_units = (cols - chunk_col) / kUnitCols;
      ptx::Quad fragments[kWarpUnits / 2];
      load_weights(fragments, chunk, half * kWarpUnits, chunk_units - 1);
      release();
      const bf16* x_chunk = x.front();
      VD_NO_UNROLL
      for (; chunk_col >= x_col + x_chunk_cols; x_col += x_chunk_cols) {
        x.pop();
        x_chunk = x.front();
      }
      const int col = chunk_col + half * kWarpCols;
      sums.add(fragments, x_chunk + (col - x_col) * Rows, gains, col, cols);
      chunk_col += stride;
    });
    sums.store(scratch_, gains != nullptr);
    // Idle teams must pass x on before they stand at the barrier.
    x.skip_rest();
    core.sync();
  }

  /// Row `row` of x times weight rows `col` and `col + 1`.
  VD_DEVICE Pair pair(int row, int col) const {
    Pair total{0, 0};
    each_warp_of(col / kWeightGroup, [&](int warp) {
      total = total + load_pair(&scratch_.sums[warp][row][col & (kWeightGroup - 1)]);
    });
    return total;
  }

  /// The sum of the squares of a row of x.
  VD_DEVICE float squares(int row) const {
    float total = 0;
    each_warp_of(0, [&](int warp) { total += scratch_.squares[warp][row]; });
    return total;
  }

 private:
  /// One warp's part of the product, in registers.
  class Sums {
   public:
    VD_DEVICE void add(const ptx::Quad (&weights)[kWarpUnits / 2], const bf16* x, const bf16* gains, int col,
                       int cols) {
      const int lane = lane_index(), units = (cols - col) / kUnitCols - lane / 4 / Rows;
      VD_UNROLL
      for (int load = 0; load < Rows; ++load) {
        const int first_unit = load * 4 * kStrands;
        const auto is_there = [&](int matrix) { return first_unit + matrix * kStrands < units; };
        const auto masked = [&](ptx::Quad q) {
          return ptx::Quad{is_there(0) ? q.x : 0, is_there(1) ? q.y : 0, is_there(2) ? q.z : 0,
                           is_there(3) ? q.w : 0};
        };
        ptx::Quad b = masked(ptx::load_matrices(x + (load * ptx::kWarpSize + lane) * kUnitCols));
        if (gains != nullptr) {
          // The diagonal of x times x holds the sums of squares.
          ptx::multiply_add(squares_[0], {b.x, 0, b.y, 0}, b.x, b.y);
          ptx::multiply_add(squares_[1], {b.z, 0, b.w, 0}, b.z, b.w);
          const ptx::Quad g = ptx::load_matrices(
              gains + lesser(col + (first_unit + lane / Rows) * kUnitCols, cols - kUnitCols));
          b = {ptx::multiply_pairs(b.x, g.x), ptx::multiply_pairs(b.y, g.y), ptx::multiply_pairs(b.z, g.z),
               ptx::multiply_pairs(b.w, g.w)};
        }
        VD_UNROLL
        for (int i = 0; i < 2 * kStrands; ++i) {
          const int step = load * 2 * kStrands + i;
          ptx::multiply_add(products_[step % kChains], weights[step], i < kStrands ? b.x : b.z,
                            i < kStrands ? b.y : b.w);
        }
      }
    }

    VD_DEVICE void store(Scratch& scratch, bool with_squares) const {
      const int lane = lane_index(), warp = Core::warp(), first_column = lane % 4 * 2;
      float values[4] = {};
      VD_UNROLL
      for (int chain = 0; chain < kChains; ++chain) {
        VD_UNROLL
        for (int i = 0; i < 4; ++i)
          if ((first_column + i % 2) / Rows == chain % kStrands) values[i] += products_[chain][i];
      }
      VD_UNROLL
      for (int i = 0; i < 4; i += Rows == 1 ? 2 : 1) {
        const float sum =
            combine_lanes<greater(Rows / 2, 1), 4>(Rows == 1 ? values[i] + values[i + 1] : values[i], Plus{});
        if (first_column < Rows) scratch.sums[warp][first_column + i % 2][lane / 4 + i / 2 * 8] = sum;
      }
      if (!with_squares) return;
      const int column = lane % 8;
      const float diagonal =
          lane / 4 % 2 == 0 ? squares_[0][0] + squares_[1][0] : squares_[0][1] + squares_[1][1];
      const float total = combine_lanes<Rows, 8>(shuffle(diagonal, column * 4 + column / 2), Plus{});
      if (lane < Rows) scratch.squares[warp][lane] = total;
    }

   private:
    float products_[kChains][4] = {};
    float squares_[2][4] = {};
  };

  // Past the last unit, x is masked to zero; the weights only need to be finite there.
  VD_DEVICE static void load_weights(ptx::Quad (&fragments)[kWarpUnits / 2], const bf16* chunk,
                                     int first_unit, int last_unit) {
    const int lane = lane_index();
    const bf16* row = chunk + lane % kWeightGroup * kUnitCols;
    VD_UNROLL
    for (int step = 0; step < kWarpUnits / 2; ++step) {
      const int unit =
          first_unit + step / kStrands * 2 * kStrands + step % kStrands + lane / kWeightGroup * kStrands;
      fragments[step] = ptx::load_matrices(row + lesser(unit, last_unit) * (kWeightGroup * kUnitCols));
    }
  }

  VD_DEVICE int teams() const { return tiles_ == 3 ? 3 : kTeams; }

  template <class F>
  VD_DEVICE void each_warp_of(int tile, F f) const {
    const unsigned members = (tiles_ == 1 ? 0b1111U : tiles_ == 2 ? 0b0101U : 0b0001U) << tile;
    VD_UNROLL
    for (int warp = 0; warp < kComputeWarps; ++warp)
      if ((members >> (warp / kWarpsPerTeam) & 1) != 0) f(warp);
  }

  Scratch& scratch_;
  int tiles_;
};

}  // namespace vdcores::gpu
