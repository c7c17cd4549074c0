// The experts' products for up to eight rows, on tensor cores. A unit is often only a few chunks, so nothing
// is set up anew for it, and the warps never meet: each has one tile of the unit, along all of k.
#pragma once

#include "ops/linear/narrow_sums.h"

namespace vdcores::experts {

/// A chunk of x has this many columns, and so has one of weights. In fewer bits that has several tiles.
constexpr int kChunkCols = 2 * gpu::kWarpCols;
template <class Format>
constexpr int kChunkTiles = formats::Bf16::kWords / Format::kWords;

template <int Rows, class Format>
class TileProducts {
  using Weights = gpu::WarpWeights<Rows, Format>;

 public:
  /// A warp's seat is its number.
  using Scratch = gpu::NarrowScratch<Rows>;

  VD_DEVICE TileProducts(gpu::Core::Streams<bf16>& weights, gpu::Core::Streams<bf16>& x)
      : weights_(weights.joined()), x_(x.joined()) {
    weights_.release_without_fences();
  }

  /// Of the next unit. `factors` has the last units of each of its tiles, if the format has any.
  VD_DEVICE void multiply(int tiles, const Held<bf16>& gain, const std::byte* factors, Scratch& scratch) {
    const int warp = gpu::Core::uniform_warp(), lane = gpu::lane_index(), cols = x_.cols();
    const int teams = ceil_div<unsigned>(tiles, kChunkTiles<Format>),
              rounds = ceil_div<unsigned>(cols, kChunkCols);
    const int own = warp % kChunkTiles<Format> * kTileElements;
    const bool is_normed = static_cast<bool>(gain);
    gpu::NarrowSums<Rows, Format> sums(lane);
    int chunk_col = 0;
    weights_.next_run(teams * rounds);
    x_.next_run(rounds);
    weights_.template deal<kChunkTiles<Format>>(teams, [&](int /*index*/, const bf16* chunk, auto release) {
      const int left = cols - chunk_col, end = warp < tiles ? lesser(left, kChunkCols) : 0;
      const bf16* x = x_.front();
      VD_NO_UNROLL
      for (int step = 0; step < end; step += gpu::kWarpCols, x += gpu::kWarpCols * Rows) {
        const bool is_whole = step + gpu::kWarpCols <= left;
        Weights mine[] = {Weights(chunk + own, step, left)};
        is_whole ? mine[0].template hold<true>(lane) : mine[0].template hold<false>(lane);
        mine[0].unpack_held();
        if (!is_whole) [[unlikely]] {
          sums.template add<false>(mine, x, is_normed, gain.values(), chunk_col + step, cols);
          if (is_normed) sums.template add_squares<false>(x, left - step);
        } else if (is_normed) {
          sums.template add_squares<true>(x, left - step);
          sums.template add<true>(mine, x, true, gain.values(), chunk_col + step, cols);
        } else {
          sums.template add<true>(mine, x, false, gain.values(), chunk_col + step, cols);
        }
      }
      release();
      x_.pop();
      chunk_col += kChunkCols;
    });
    x_.skip_rest();
    if (warp >= tiles) return;
    sums.store(scratch, 0, warp, factors + warp * formats::kTileUnitBytes);
    sums.store_squares(scratch, warp);
  }

 private:
  /// Of one tile in a chunk.
  static constexpr int kTileElements =
      kChunkCols / formats::kBlockCols * formats::Tiling<Format>::kBlockBytes / sizeof(bf16);

  gpu::Core::Stream<bf16> weights_, x_;
};

}  // namespace vdcores::experts
