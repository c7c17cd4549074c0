// The product of up to four weight tiles with up to 32 rows, on tensor cores.
//
// A pair of warps takes a chunk, and a pair stays with one tile. After a stall that drains the ring
// far faster than all eight warps taking every chunk would.
#pragma once

#include "ops/linear/narrow_sums.h"

namespace vdcores::gpu {

/// A chunk is one step of this many columns. In fewer bits it may be several, and so stays near 16 KB.
constexpr int kNarrowChunkCols = 2 * kWarpCols;
constexpr int kNarrowTiles = 4;

template <int Rows, class Format = formats::Bf16>
class NarrowProduct {
  using Tiling = formats::Tiling<Format>;
  using Weights = WarpWeights<Rows, Format>;
  static constexpr int kWarpsPerTeam = kNarrowChunkCols / kWarpCols;
  static constexpr int kTeams = kComputeWarps / kWarpsPerTeam;

 public:
  using Scratch = NarrowScratch<Rows>;
  static constexpr int kMostSteps = formats::Bf16::kWords / Format::kWords;

  /// `factors` has the last units of each tile, if the format has any. Products that follow each other in
  /// one task alternate between two `Scratch`es, so that none waits until the last one's sums have been read.
  VD_DEVICE NarrowProduct(Core& core, Core::Stream<bf16>& weights, Core::Stream<bf16>& x,
                          const Held<bf16>& gain, const Tile<bf16>& factors = {}, int scratch = 0)
      : scratch_(core.scratch<Scratch>()[scratch]) {
    // Chunks go down the tiles, then along k. Fewer tiles than teams leave several teams to each.
    const int tiles = ceil_div(weights.rows(), Tiling::kStoredRows), sharing = tiles == 1   ? kTeams
                                                                               : tiles == 2 ? kTeams / 2
                                                                                            : 1;
    const int warp = Core::uniform_warp(), team = warp / kWarpsPerTeam, half = warp % kWarpsPerTeam;
    const int turn = tiles == 1 ? team : tiles == 2 ? team / 2 : 0, tile = team - turn * tiles;
    seats_per_tile_ = sharing * kWarpsPerTeam;
    const int seat = tile * seats_per_tile_ + turn * kWarpsPerTeam + half;

    const int cols = x.cols(), x_chunk_cols = x.chunk_cols();
    const int chunk_cols = kMostSteps == 1 ? kNarrowChunkCols : Tiling::cols_in(weights.chunk_cols());
    const bool is_normed = static_cast<bool>(gain);
    const bf16* gains = gain.values();
    int x_end = 0;
    const auto x_at = [&](int col) {
      VD_NO_UNROLL
      for (; col >= x_end; x_end += x_chunk_cols) {
        if (x_end > 0) x.pop();
        x.front();
      }
      return x.landed() + (col - (x_end - x_chunk_cols)) * Rows;
    };

    const int lane = lane_index();
    NarrowSums<Rows, Format> sums(lane);
    int chunk_col = turn * chunk_cols;
    // A team that waits for a slot must not keep x from the team that holds that slot.
    const auto let_x_pass = [&] {
      if constexpr (!Weights::kAreHeld || kMostSteps > 1)
        if (weights.slots() < kTeams && team < sharing * tiles && chunk_col < cols) [[unlikely]]
          x_at(chunk_col);
    };
    let_x_pass();
    weights.deal<kWarpsPerTeam>(sharing * tiles, [&](int /*index*/, const bf16* chunk, auto release) {
      VD_NO_UNROLL
      for (int step_col = 0;; step_col += kNarrowChunkCols) {
        const int in_chunk = step_col + half * kWarpCols, col = chunk_col + in_chunk;
        const bool is_last =
            kMostSteps == 1 || step_col + kNarrowChunkCols >= lesser(chunk_cols, cols - chunk_col);
        const bool is_whole = col + kWarpCols <= cols;
        Weights mine(chunk, in_chunk, cols - chunk_col);
        if constexpr (Weights::kAreHeld) {
          is_whole ? mine.template load<true>(lane) : mine.template load<false>(lane);
          if (is_last) release();
          mine.unpack();
        }
        const bf16* my_x = x_at(col);
        if (!is_whole) [[unlikely]] {
          sums.template add<false>(mine, my_x, is_normed, gains, col, cols);
        } else if (is_normed) {
          sums.template add<true>(mine, my_x, true, gains, col, cols);
        } else {
          sums.template add<true>(mine, my_x, false, gains, col, cols);
        }
        if (is_last) break;
      }
      if constexpr (!Weights::kAreHeld) release();
      chunk_col += sharing * chunk_cols;
      let_x_pass();
    });
    sums.store(scratch_, seat, tile == 0, factors.data + lesser(tile, tiles - 1) * formats::kTileUnitBytes);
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

  Scratch& scratch_;
  int seats_per_tile_;
};

}  // namespace vdcores::gpu
