// Turns weights into the operands of a wide product. Its sums are too many to be scaled group by
// group, so the weights are, and are rounded to bf16 as a dequantized checkpoint's would be.
#pragma once

#include "ops/formats/in_bf16.h"
#include "ops/linear/linear.h"
#include "runtime/cuda/compute_core.h"

namespace vdcores::gpu {

/// What the tensor cores are given at once. A chunk has this many columns, or a multiple.
constexpr int kWideChunkCols = 64;

/// The columns in a chunk of x.
VD_SHARED constexpr int wide_x_cols(int rows) { return greater(kWideChunkCols, 8192 / rows); }

/// For one tile of each chunk of the weights, or the last if there are fewer.
template <class Format>
class WideUnpacker {
  using Tiling = formats::Tiling<Format>;

 public:
  VD_DEVICE WideUnpacker(const Core::Stream<bf16>& weights, int tile)
      : tile_(ptx::shared_memory() +
              pinned(lesser(tile, (weights.chunk_rows() - 1) / Tiling::kStoredRows) * tile_bytes(weights))),
        lane_(lane_index()) {}

  /// Of 64 columns each.
  VD_DEVICE static uint32_t steps_in_chunk(const Core::Stream<bf16>& weights) {
    return tile_bytes(weights) / (Tiling::kBlockBytes / 2);
  }

  /// The columns of a step whose chunk has landed: all 64, or the 32 of `first_quad`.
  template <int Sixteens>
  VD_DEVICE void take(const Core::Stepper& at, ptx::Quad (&operands)[Sixteens], int first_quad = 0) const {
    constexpr int kQuads = Sixteens / 2;
    const uint32_t half = Tiling::kHasGroups ? at.step() % 2 : at.step();
    const std::byte* block = tile_ + (at.unit() * kUnitBytes + (at.step() - half) / 2 * Tiling::kBlockBytes);
    const std::byte* mine = block + (half * (Tiling::kCodeBytes / 2) + lane_ * kUnitBytes);
    uint32_t words[2][2 * Format::kWords] = {}, pairs[2][kQuads][4];
    VD_UNROLL
    for (int unit = 0; unit < 2 * Format::kWords; unit += 2) {
      if (unit + 1 < first_quad * Format::kWords || unit >= (first_quad + kQuads) * Format::kWords) continue;
      const ptx::Quad four = ptx::load_matrices(mine + unit * formats::kTileUnitBytes);
      words[0][unit] = four.x, words[1][unit] = four.y, words[0][unit + 1] = four.z,
      words[1][unit + 1] = four.w;
    }
    VD_UNROLL
    for (int i = 0; i < 2 * kQuads; ++i) {
      const int eight = i % 2, quad = first_quad + i / 2;
      Format::unpack(&words[eight][quad * Format::kWords], pairs[eight][i / 2]);
      VD_UNROLL
      for (int unit = 0; unit < 4; ++unit) {
        const int col = half * kWideChunkCols + quad * formats::kQuadCols + unit * 8;
        uint32_t& pair = pairs[eight][i / 2][unit];
        pair = scaled(pair, block, col, 8 * eight + lane_ / 4);
      }
    }
    VD_UNROLL
    for (int sixteen = 0; sixteen < Sixteens; ++sixteen) {
      const int quad = sixteen / 2, unit = sixteen % 2 * 2;
      operands[sixteen] = {pairs[0][quad][unit], pairs[1][quad][unit], pairs[0][quad][unit + 1],
                           pairs[1][quad][unit + 1]};
    }
  }

 private:
  /// In a chunk.
  VD_DEVICE static uint32_t tile_bytes(const Core::Stream<bf16>& weights) {
    return weights.chunk_cols() * Tiling::kStoredRows * int{sizeof(bf16)};
  }

  VD_DEVICE static uint32_t scaled(uint32_t pair, const std::byte* block, unsigned col, int row) {
    if constexpr (Tiling::kHasGroups) {
      return formats::in_bf16<Format>(pair, Tiling::scale(block, col / Format::kGroupCols, row));
    } else {
      return formats::in_bf16<Format>(pair, {});
    }
  }

  const std::byte* tile_;  // if the chunk began shared memory
  int lane_;
};

}  // namespace vdcores::gpu
