// Turns packed weights into the operands of a wide product. Its sums are too many to be scaled group by
// group, so the weights are, and are rounded to bf16 as a dequantized checkpoint's would be.
#pragma once

#include "ops/linear/linear.h"
#include "runtime/cuda/compute_core.h"

namespace vdcores::gpu {

/// What the tensor cores are given at once. A chunk has this many columns, or a multiple.
constexpr int kWideChunkCols = 64;

/// A warp's operand has its warpgroup's eight rows of two neighbouring tiles.
template <class Format>
class WideUnpacker {
  using Tiling = formats::Tiling<Format>;

 public:
  VD_DEVICE explicit WideUnpacker(Core::Stream<bf16>& weights)
      : weights_(weights), tile_bytes_(weights.chunk_cols() * Tiling::kStoredRows * int{sizeof(bf16)}) {}

  /// The next 64 columns.
  VD_DEVICE void take(ptx::Quad (&operands)[4]) {
    const int lane = lane_index(), warp = Core::warp(), eight = warp / 4 * 8;
    const std::byte* block = reinterpret_cast<const std::byte*>(weights_.front()) +
                             warp % 4 * 2 * tile_bytes_ + halves_ / 2 * Tiling::kBlockBytes;
    const std::byte* mine = block + lane / 8 % 2 * tile_bytes_ + halves_ % 2 * (Tiling::kCodeBytes / 2) +
                            lane / 16 * formats::kTileUnitBytes + (eight + lane % 8) * kUnitBytes;
    uint32_t words[2][2 * Format::kWords], pairs[2][2][4];
    VD_UNROLL
    for (int unit = 0; unit < 2 * Format::kWords; unit += 2) {
      const ptx::Quad four = ptx::load_matrices(mine + unit * formats::kTileUnitBytes);
      words[0][unit] = four.x, words[1][unit] = four.y, words[0][unit + 1] = four.z,
      words[1][unit + 1] = four.w;
    }
    VD_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int tile = i % 2, quad = i / 2;
      Format::unpack(&words[tile][quad * Format::kWords], pairs[tile][quad]);
      VD_UNROLL
      for (int unit = 0; unit < 4; ++unit) {
        const int col = halves_ % 2 * kWideChunkCols + quad * formats::kQuadCols + unit * 8;
        uint32_t& pair = pairs[tile][quad][unit];
        pair = scaled(pair, block + tile * tile_bytes_, col, eight + lane / 4);
      }
    }
    VD_UNROLL
    for (int step = 0; step < 4; ++step) {
      const int quad = step / 2, unit = step % 2 * 2;
      operands[step] = {pairs[0][quad][unit], pairs[1][quad][unit], pairs[0][quad][unit + 1],
                        pairs[1][quad][unit + 1]};
    }
    if (++halves_ * (Tiling::kBlockBytes / 2) == static_cast<unsigned>(tile_bytes_))
      weights_.pop(), halves_ = 0;
  }

 private:
  VD_DEVICE static uint32_t scaled(uint32_t pair, const std::byte* block, unsigned col, int row) {
    if constexpr (Format::kShift > 0) pair = ptx::multiply_pairs(pair, both_halves(Format::kShift));
    if constexpr (Tiling::kHasGroups) {
      const auto scale = Tiling::scale(block, col / Format::kGroupCols, row);
      if constexpr (Format::kHasZero)
        pair = ptx::multiply_add_pairs(pair, both_halves(0), pack_pair(-scale.zero(), -scale.zero()));
      const uint32_t high = pack_pair(scale.factor(), scale.factor());
      if constexpr (sizeof scale == 1) return ptx::multiply_pairs(pair, high);
      // A longer factor goes in two parts, so that only the weight is rounded.
      const float rest = scale.factor() - unpack_pair(high).first;
      pair = ptx::multiply_add_pairs(pair, high, ptx::multiply_pairs(pair, pack_pair(rest, rest)));
    }
    return pair;
  }

  Core::Stream<bf16>& weights_;
  int tile_bytes_;       // in a chunk
  unsigned halves_ = 0;  // of blocks, that have been taken of it
};

}  // namespace vdcores::gpu
