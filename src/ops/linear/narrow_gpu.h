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
  /// A tile's warps have neighbouring seats.
  struct alignas(16) Scratch {
    Pair sums[Rows][kWeightGroup / 2][kComputeWarps + 2];  // padded against bank conflicts
    float squares[Rows][kComputeWarps];
  };

  VD_DEVICE NarrowProduct(Core& core, Core::Stream<bf16>& weights, Core::Stream<bf16>& x,
                          const Held<bf16>& gain)
      : scratch_(*core.scratch<Scratch>()) {
    // Chunks go down the tiles, then along k. Fewer tiles than teams leave several teams to each.
    const int tiles = ceil_div(weights.rows(), kWeightGroup), sharing = tiles == 1   ? kTeams
                                                                        : tiles == 2 ? kTeams / 2
                                                                                     : 1;
    const int warp = Core::uniform_warp(), team = warp / kWarpsPerTeam, half = warp % kWarpsPerTeam;
    const int turn = tiles == 1 ? team : tiles == 2 ? team / 2 : 0, tile = team - turn * tiles;
    seats_per_tile_ = sharing * kWarpsPerTeam;
    const int seat = tile * seats_per_tile_ + turn * kWarpsPerTeam + half;

    const int cols = weights.cols(), x_chunk_cols = x.chunk_cols();
    const bool is_normed = static_cast<bool>(gain);
    const bf16* gains = gain.values();
    int col = turn * kNarrowChunkCols + half * kWarpCols, x_end = 0;
    const auto x_at_col = [&] {
      VD_NO_UNROLL
      for (; col >= x_end; x_end += x_chunk_cols) {
        if (x_end > 0) x.pop();
        x.front();
      }
      return x.landed() + (col - (x_end - x_chunk_cols)) * Rows;
    };

    const int lane = lane_index();
    Sums sums(lane);
    weights.deal<kWarpsPerTeam>(sharing * tiles, [&](int /*index*/, const bf16* chunk, auto release) {
      // The weights wait in registers for x, and their slot is refilled meanwhile.
      const bool is_whole = col + kWarpCols <= cols;
      ptx::Quad fragments[kWarpUnits / 2];
      if (is_whole) [[likely]] {
        load_weights<true>(fragments, chunk, lane, half * kWarpUnits, 0);
      } else {
        load_weights<false>(fragments, chunk, lane, half * kWarpUnits,
                            (cols - col) / kUnitCols + half * kWarpUnits - 1);
      }
      release();
      const bf16* mine = x_at_col();
      if (!is_whole) [[unlikely]] {
        sums.template add<false>(fragments, mine, is_normed, gains, col, cols);
      } else if (is_normed) {
        sums.template add<true>(fragments, mine, true, gains, col, cols);
      } else {
        sums.template add<true>(fragments, mine, false, gains, col, cols);
      }
      col += sharing * kNarrowChunkCols;
    });
    sums.store(scratch_, seat, tile == 0);
    x.make_way();
    core.sync();
  }

  /// Row `row` of x times weight rows `col` and `col + 1`.
  VD_DEVICE Pair pair(int row, int col) const {
    const auto pairs = static_cast<unsigned>(col) / 2;
    const auto* seats =
        reinterpret_cast<const TwoSeats*>(&scratch_.sums[row][pairs % 8][pairs / 8 * seats_per_tile_]);
    const TwoSeats none{}, a = seats[0], b = seats_per_tile_ > 2 ? seats[1] : none;
    const TwoSeats c = seats_per_tile_ > 4 ? seats[2] : none, d = seats_per_tile_ > 4 ? seats[3] : none;
    return (a.sum() + b.sum()) + (c.sum() + d.sum());
  }

  /// The sum of the squares of a row of x, if there was a gain.
  VD_DEVICE float squares(int row) const {
    const auto* seats = reinterpret_cast<const TwoSeats*>(scratch_.squares[row]);
    const Pair total = seats[0].sum() + seats[1].sum();
    return total.first + total.second;
  }

 private:
  struct alignas(16) TwoSeats {
    Pair first, second;

    VD_DEVICE Pair sum() const { return first + second; }
  };

  /// One warp's part of the product, in registers.
  class Sums {
   public:
    VD_DEVICE explicit Sums(int lane) : lane_(lane) {}

    /// Adds columns from `col` on. Unless they are `Whole`, x is zero from `cols` on.
    template <bool Whole>
    VD_DEVICE void add(const ptx::Quad (&weights)[kWarpUnits / 2], const bf16* x, bool is_normed,
                       const bf16* gains, int col, int cols) {
      const int lane = lane_, units = (cols - col) / kUnitCols - lane / 4 / Rows;
      VD_UNROLL
      for (int load = 0; load < Rows; ++load) {
        const int first_unit = load * 4 * kStrands, gain_col = col + (first_unit + lane / Rows) * kUnitCols;
        const auto kept = [&](int matrix, uint32_t pair) {
          return Whole || first_unit + matrix * kStrands < units ? pair : 0;
        };
        ptx::Quad b = ptx::load_matrices(x + (load * ptx::kWarpSize + lane) * kUnitCols);
        b = {kept(0, b.x), kept(1, b.y), kept(2, b.z), kept(3, b.w)};
        if (is_normed) {
          const ptx::Quad g =
              ptx::load_matrices(gains + (Whole ? gain_col : lesser(gain_col, cols - kUnitCols)));
          // The diagonal of x times x holds the sums of squares. The lower rows of the MMA are not used.
          ptx::multiply_add(squares_[0], {b.x, b.y, b.y, b.w}, b.x, b.y);
          ptx::multiply_add(squares_[1], {b.z, b.y, b.w, b.w}, b.z, b.w);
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

    VD_DEVICE void store(Scratch& scratch, int seat, bool counts_squares) const {
      const int lane = lane_, first_column = lane % 4 * 2, column = lane % 8;
      const float diagonal =
          lane / 4 % 2 == 0 ? squares_[0][0] + squares_[1][0] : squares_[0][1] + squares_[1][1];
      const float squares = combine_lanes<Rows, 8>(shuffle(diagonal, column * 4 + column / 2), Plus{});
      float values[4] = {};
      VD_UNROLL
      for (int chain = 0; chain < kChains; ++chain) {
        VD_UNROLL
        for (int i = 0; i < 4; ++i) {
          const bool can_match = Rows > 1 || chain % 2 == i % 2;
          if (can_match && (first_column + i % 2) / Rows == chain % kStrands)
            values[i] = kChains == kStrands ? products_[chain][i] : values[i] + products_[chain][i];
        }
      }
      VD_UNROLL
      for (int i = 0; i < 4; i += Rows == 1 ? 2 : 1)
        values[i] =
            combine_lanes<greater(Rows / 2, 1), 4>(Rows == 1 ? values[i] + values[i + 1] : values[i], Plus{});
      VD_UNROLL
      for (int i = 0; i < 4; i += Rows == 1 ? 2 : 1)
        if (first_column < Rows)
          reinterpret_cast<float*>(
              &scratch.sums[first_column + i % 2][lane / 8 + i / 2 * 4][seat])[lane / 4 % 2] = values[i];
      if (lane < Rows) scratch.squares[lane][seat] = counts_squares ? squares : 0;
    }

   private:
    int lane_;
    float products_[kChains][4] = {};
    float squares_[2][4] = {};
  };

  // Past the last unit, x is masked to zero; the weights only need to be finite there.
  template <bool Whole>
  VD_DEVICE static void load_weights(ptx::Quad (&fragments)[kWarpUnits / 2], const bf16* chunk, int lane,
                                     int first_unit, int last_unit) {
    const bf16* row = chunk + lane % kWeightGroup * kUnitCols;
    VD_UNROLL
    for (int step = 0; step < kWarpUnits / 2; ++step) {
      const int unit =
          first_unit + lane / kWeightGroup * kStrands + step / kStrands * 2 * kStrands + step % kStrands;
      fragments[step] =
          ptx::load_matrices(row + (Whole ? unit : lesser(unit, last_unit)) * (kWeightGroup * kUnitCols));
    }
  }

  Scratch& scratch_;
  int seats_per_tile_;
};

}  // namespace vdcores::gpu
