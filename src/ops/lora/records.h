// How adapters lie on the device, and what their handlers are told.
//
// An adapter's rank is cut into tiles of 16. Each projection has two pools, in row groups of one tile:
//
//   down   a group for each tile and part of the projection: 16 rows of that part's A
//   up     a group for each tile: 16 rows of B transposed, its columns in the order of the weight's rows
//
// So any columns of a tile are one bulk copy, and a step reads only the tiles that its rows use.
#pragma once

#include "base/math.h"
#include "isa/terms.h"

namespace vdcores::lora {

constexpr int kRankTile = 16;
constexpr int kMostParts = 3;
/// Wide programs take rows in blocks of one MMA's height.
constexpr int kBlockRows = 16;
constexpr int kDownChunkCols = 512;
constexpr int kUpChunkCols = 128;

/// Which part of a joined projection a column of its product belongs to. The parts repeat with a period.
struct PartMap {
  int period;
  int second, third;  // where they begin within a period

  VD_SHARED int part_of(int col) const {
    // Floats divide in a fifth of the instructions, and exactly enough for a million columns.
    const auto periods =
        static_cast<int>(quotient(static_cast<float>(col) + 0.5F, static_cast<float>(period)));
    const int within = col - periods * period;
    return (within >= second ? 1 : 0) + (within >= third ? 1 : 0);
  }
};

/// In a wide program, one part of one tile, for some rows of a block.
struct BlockFactor {
  Run matrix;
  Run block;
  int32_t rows;  // a bit for each
  int32_t col;   // of the result
};

/// In a wide program, who uses a tile of the up pool.
struct TileUse {
  int32_t rows;  // of the block, a bit for each
  int32_t rank;  // at which the tile begins within its adapter
};

}  // namespace vdcores::lora
