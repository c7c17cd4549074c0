// The experts' products for up to eight rows, on tensor cores. A unit is often only a few chunks, so nothing
// is set up anew for it, and the warps never meet: each has one tile of the unit, along all of k.
#pragma once

#include "ops/formats/sums.h"
#include "runtime/cuda/compute_core.h"

namespace vdcores::experts {

/// A chunk of x has this many columns, and so has one of weights. In fewer bits that has several tiles.
constexpr int kChunkCols = 4 * formats::kBlockCols;
template <class Format>
constexpr int kChunkTiles = formats::Bf16::kWords / Format::kWords;

/// One warp's sums of a tile. Weight rows are the MMA's 16 rows, and rows of x its 8 columns. As in `linear`,
/// no weight is rounded: zero points and factors are applied to the sums.
template <class Format>
class TileSums {
  using Tiling = formats::Tiling<Format>;

 public:
  /// Adds a block. `x` is this lane's row of `ldmatrix`, and the next such lies `pitch` further. Unless the
  /// block is `Whole`, it ends after `cols`.
  template <bool Whole>
  VD_DEVICE void add(const std::byte* block, const bf16* x, int pitch, int cols) {
    const int lane = gpu::lane_index();
    uint32_t upper[Tiling::kBlockUnits], lower[Tiling::kBlockUnits];
    VD_UNROLL
    for (int unit = 0; unit < Tiling::kBlockUnits; unit += 2) {
      const ptx::Quad four = ptx::load_matrices(block + (unit * formats::kTileUnitBytes + lane * kUnitBytes));
      upper[unit] = four.x, lower[unit] = four.y, upper[unit + 1] = four.z, lower[unit + 1] = four.w;
    }
    VD_UNROLL
    for (int quad = 0; quad < formats::kBlockCols / formats::kQuadCols; ++quad) {
      uint32_t up[4], low[4];
      Format::unpack(upper + quad * Format::kWords, up);
      Format::unpack(lower + quad * Format::kWords, low);
      const ptx::Quad b = gpu::raised<kBoost>(ptx::load_matrices(x + quad * pitch));
      multiply<Whole>(block, 2 * quad, cols, {up[0], low[0], up[1], low[1]}, b.x, b.y);
      multiply<Whole>(block, 2 * quad + 1, cols, {up[2], low[2], up[3], low[3]}, b.z, b.w);
    }
  }

  /// Weight row `lane / 4 + 8 * half` times rows `lane % 4 * 2` and the next of x, without its row's factor.
  VD_DEVICE Pair totals(int half) const {
    const auto total = [&](int i) { return Tiling::kHasGroups ? scaled_[i] : product(i); };
    return Pair{total(2 * half), total(2 * half + 1)} * kUnboost;
  }

 private:
  static constexpr int kDepth = 16;  // of an MMA
  /// Independent sums, which hide the MMA's latency. With small groups, the next group does that.
  static constexpr int kChains = Tiling::kHasGroups && Format::kGroupCols < formats::kBlockCols ? 1 : 2;
  static constexpr int kBoost = gpu::kBoostOf<Format>;
  static constexpr float kUnboost = formats::power_of_two(Format::kShift - kBoost);

  VD_DEVICE float product(int i) const {
    return kChains == 1 ? sums_[0][i] : sums_[0][i] + sums_[kChains - 1][i];
  }

  template <bool Whole>
  VD_DEVICE void multiply(const std::byte* block, int step, int cols, ptx::Quad weights, uint32_t x_low,
                          uint32_t x_high) {
    if (!Whole && step * kDepth >= cols) weights = {}, x_low = x_high = 0;
    ptx::multiply_add(sums_[step % kChains], weights, x_low, x_high);
    if constexpr (Format::kHasZero) ptx::multiply_add(of_x_, gpu::powers_of_two<0>(), x_low, x_high);
    if constexpr (Tiling::kHasGroups)
      if ((step + 1) * kDepth % Format::kGroupCols == 0) end_group(block, step * kDepth / Format::kGroupCols);
  }

  VD_DEVICE void end_group(const std::byte* block, int group) {
    VD_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto scale = Tiling::scale(block, group, gpu::lane_index() / 4 + i / 2 * 8);
      scaled_[i] += gpu::scaled_sum<Format::kHasZero>(product(i), of_x_[i], scale);
      sums_[0][i] = 0, sums_[kChains - 1][i] = 0, of_x_[i] = 0;
    }
  }

  float sums_[kChains][4] = {};
  float scaled_[4] = {};  // where there are groups
  float of_x_[4] = {};    // where there are zero points
};

template <int Rows, class Format>
class TileProducts {
  using Tiling = formats::Tiling<Format>;

 public:
  /// With `summed`, x has so many rows, and each warp takes the one that belongs to its expert.
  VD_DEVICE TileProducts(gpu::Core::Streams<bf16>& weights, gpu::Core::Streams<bf16>& x, int summed)
      : weights_(weights.joined()), x_(x.joined()), x_rows_(summed > 0 ? summed : Rows) {
    weights_.release_without_fences();
    const int lane = gpu::lane_index(), row = (summed > 0 ? gpu::Core::warp() : lane) & (x_rows_ - 1);
    own_x_ = (lane / 8 * x_rows_ + row) * kUnitCols;
  }

  /// This warp's tile of the next unit.
  VD_DEVICE TileSums<Format> multiply(int tiles) {
    const int warp = gpu::Core::uniform_warp(), cols = x_.cols();
    const int teams = ceil_div<unsigned>(tiles, kChunkTiles<Format>),
              rounds = ceil_div<unsigned>(cols, kChunkCols);
    TileSums<Format> sums;
    int left = warp < tiles ? cols : 0;
    weights_.next_run(teams * rounds);
    x_.next_run(rounds);
    weights_.template deal<kChunkTiles<Format>>(teams, [&](int /*index*/, const bf16* chunk, auto release) {
      add_chunk(sums, reinterpret_cast<const std::byte*>(chunk) + warp % kChunkTiles<Format> * kTileBytes,
                x_.front() + own_x_, lesser(left, kChunkCols));
      release();
      x_.pop();
      left -= kChunkCols;
    });
    x_.skip_rest();
    return sums;
  }

 private:
  static constexpr int kUnitCols = kUnitBytes / sizeof(bf16), kChunkBlocks = kChunkCols / formats::kBlockCols;
  /// Of one tile in a chunk.
  static constexpr int kTileBytes = kChunkBlocks * Tiling::kBlockBytes;
  /// The blocks of a chunk then hide each other's latencies. A lone row's task is too short for that:
  /// fetching an instruction for the first time takes several times as long as running it.
  static constexpr bool kUnrolls = ptx::kWarpgroupsPassRegisters && Rows > 1;

  VD_DEVICE void add_chunk(TileSums<Format>& sums, const std::byte* block, const bf16* x, int cols) const {
    const int pitch = formats::kQuadCols * x_rows_, block_pitch = formats::kBlockCols * x_rows_;
    if (kUnrolls && cols == kChunkCols) {
      VD_UNROLL
      for (int i = 0; i < kChunkBlocks; ++i)
        sums.template add<true>(block + i * Tiling::kBlockBytes, x + i * block_pitch, pitch, 0);
      return;
    }
    VD_NO_UNROLL
    for (; cols >= formats::kBlockCols;
         cols -= formats::kBlockCols, block += Tiling::kBlockBytes, x += block_pitch)
      sums.template add<true>(block, x, pitch, 0);
    if (cols > 0) [[unlikely]]
      sums.template add<false>(block, x, pitch, cols);
  }

  gpu::Core::Stream<bf16> weights_, x_;
  int x_rows_, own_x_ = 0;
};

}  // namespace vdcores::experts
