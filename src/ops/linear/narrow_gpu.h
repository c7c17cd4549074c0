// The product of up to four weight tiles, or stacks of them, with up to 16 rows, on tensor cores.
//
// A pair of warps takes a chunk, and a pair stays with one tile. After a stall that drains the ring
// far faster than all eight warps taking every chunk would. The pairs of one stack share a chunk of several
// steps, which keeps them near each other in x.
#pragma once

#include "ops/linear/narrow_sums.h"

namespace vdcores::gpu {

/// A chunk is one step of this many columns. In fewer bits it may be several, and so stays near 16 KB.
constexpr int kNarrowChunkCols = 2 * kWarpCols;
VD_SHARED constexpr int most_narrow_steps(int format_words) { return formats::Bf16::kWords / format_words; }
/// A chunk has all of a stack, where that leaves it no larger.
VD_SHARED constexpr int narrow_chunk_tiles(int format_words, int stack) {
  return lesser(stack, most_narrow_steps(format_words));
}
/// In a task, unless they are stacked.
constexpr int kNarrowTiles = 4;

/// A warp takes the same columns of `Stack` neighbouring tiles at once, and reads their x only once.
template <int Rows, class Format = formats::Bf16, int Stack = 1>
class NarrowProduct {
  using Tiling = formats::Tiling<Format>;
  using Weights = WarpWeights<Rows, Format, Stack>;
  static constexpr int kWarpsPerTeam = kNarrowChunkCols / kWarpCols;
  static constexpr int kTeams = kComputeWarps / kWarpsPerTeam;
  static constexpr int kChunkTiles = narrow_chunk_tiles(Format::kWords, Stack);
  static constexpr int kChunks = Stack / kChunkTiles;  // that a team takes at once
  static constexpr bool kIsOneStep = most_narrow_steps(Format::kWords) == kChunkTiles;
  static_assert(Stack <= 2);

 public:
  using Scratch = NarrowScratch<Rows, Stack>;

  /// `factors` has the last units of each tile, if the format has any.
  VD_DEVICE NarrowProduct(Core& core, Core::Stream<bf16>& weights, Core::Stream<bf16>& x,
                          const Held<bf16>& gain, const Tile<bf16>& factors = {})
      : scratch_(*core.scratch<Scratch>()) {
    // Chunks go down the tiles, then along k. Fewer stacks than teams leave several teams to each.
    const int tiles = ceil_div(weights.rows(), Tiling::kStoredRows), stacks = ceil_div(tiles, Stack);
    const int sharing = stacks == 1 ? kTeams : stacks == 2 ? kTeams / 2 : 1;
    const int warp = Core::uniform_warp(), team = warp / kWarpsPerTeam, member = warp % kWarpsPerTeam;
    const int turn = stacks == 1 ? team : stacks == 2 ? team / 2 : 0, stack = team - turn * stacks;
    const bool has_second = Stack > 1 && stack * Stack + 1 < tiles;
    seats_per_tile_ = sharing * kWarpsPerTeam;

    const int cols = x.cols(), end = stack < stacks ? cols : 0;
    const int chunk_cols = kIsOneStep ? kNarrowChunkCols : Tiling::cols_in(weights.chunk_cols());
    // One, two or four teams take a chunk together.
    const int together = kIsOneStep || Stack == 1 ? 1 : lesser(sharing, chunk_cols / kNarrowChunkCols);
    const int log_together = together / 2, turns = sharing >> log_together;
    const int chunks_down = kChunks > 1 ? tiles : stacks;
    [[maybe_unused]] const int to_second = has_second ? weights.chunk_cols() * Tiling::kStoredRows : 0;
    const bool is_normed = static_cast<bool>(gain);
    const bf16* gains = gain.values();
    WalkedColumns<Rows> x_columns(x);
    auto dealt = weights.deal_freely();
    dealt.skip((turn >> log_together) * chunks_down + stack * kChunks);
    const auto release = [&] {
      dealt.release(kComputeWarps / kWarpsPerTeam >> log_together, kChunks > 1 && has_second);
    };

    const int lane = lane_index();
    using Sums = NarrowSums<Rows, Format, Stack>;
    Sums sums(lane);
    int squares_in = stack;  // steps; the stacks take turns
    int chunk_col = (turn >> log_together) * chunk_cols;
    const bool has_few_slots = weights.slots() < kTeams * kChunks;
    // Adds this team's chunks that begin up to `last_col`.
    const auto add_chunks = [&]<bool Whole, bool MayBeNormed>(int last_col) {
      const bool has_gain = MayBeNormed && (Whole || is_normed);
      VD_NO_UNROLL
      for (; chunk_col <= last_col; chunk_col += turns * chunk_cols) {
        // A team that waits for a slot must not keep x from the team that holds that slot.
        if constexpr (!Whole && (!Weights::kAreHeld || !kIsOneStep))
          if (has_few_slots) x_columns.from(chunk_col);
        const bf16* chunks[Stack] = {dealt.front()};
        if constexpr (Stack > 1)
          chunks[1] = kChunks > 1 ? dealt.after(has_second).front() : chunks[0] + to_second;
        const int chunk_end = Whole ? chunk_cols : lesser(chunk_cols, cols - chunk_col);
        int step_col = (turn & (together - 1)) * kNarrowChunkCols;
        bool is_last = !Whole && !kIsOneStep && Stack > 1 && step_col >= chunk_end;
        if (is_last) release();
        VD_NO_UNROLL
        for (; !is_last; step_col += together * kNarrowChunkCols) {
          const int in_chunk = step_col + member * kWarpCols, col = chunk_col + in_chunk;
          is_last = kIsOneStep || step_col + together * kNarrowChunkCols >= chunk_end;
          Weights mine[Stack];
          VD_UNROLL
          for (int tile = 0; tile < Stack; ++tile) {
            mine[tile] = Weights(chunks[tile], in_chunk, cols - chunk_col);
            if constexpr (Weights::kAreHeld) mine[tile].template load<Whole>(lane);
          }
          if (Weights::kAreHeld && is_last) release();
          mine[0].unpack_held();
          const bf16* x_now = x_columns.from(col);
          sums.template add<Whole>(mine, x_now, has_gain, gains, col, cols);
          if (!Weights::kAreHeld && is_last) release();
          if (!Sums::kSquaresAll && has_gain && squares_in-- == 0) {
            sums.template add_squares<Whole>(x_now, cols - col);
            squares_in = stacks - 1;
          }
        }
        Whole ? dealt.step(turns * chunks_down) : dealt.skip(turns * chunks_down);
      }
    };
    // Two warps cannot hide the time of a branch from each other, so the usual chunks have loops without any.
    const int last_whole = has_few_slots ? -1 : end - chunk_cols;
    if (is_normed) {
      add_chunks.template operator()<true, true>(last_whole);
    } else {
      add_chunks.template operator()<true, false>(last_whole);
    }
    add_chunks.template operator()<false, true>(end - 1);
    // The squares come first, so that their shuffles and those of the sums overlap.
    sums.store_squares(scratch_, warp, !Sums::kSquaresAll || stack == 0);
    VD_UNROLL
    for (int tile = 0; tile < Stack; ++tile) {
      const int index = stack * Stack + tile;
      sums.store(scratch_, tile, index * seats_per_tile_ + turn * kWarpsPerTeam + member,
                 factors.data + lesser(index, tiles - 1) * formats::kTileUnitBytes);
    }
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
