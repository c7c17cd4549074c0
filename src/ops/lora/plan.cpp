#include "ops/lora/plan.h"

#include <algorithm>
#include <vector>

#include "ops/linear/linear.h"

namespace vdcores {
namespace {

using namespace lora;

/// The tiles that one block of rows uses, each listed once for all its rows.
struct BlockTiles {
  BlockTiles(std::span<const Span> tiles_by_row, int block) {
    const Span rows = Span{block, 1}.scaled(kBlockRows).clipped(static_cast<int>(tiles_by_row.size()));
    for (int row = 0; row < rows.size; ++row) {
      const Span mine = tiles_by_row[rows.begin + row];
      const auto first = std::ranges::find(tiles, mine.begin) - tiles.begin();
      const bool is_new = first == std::ssize(tiles);
      for (int tile = 0; tile < mine.size; ++tile) {
        if (is_new) {
          tiles.push_back(mine.begin + tile);
          uses.push_back({0, tile * kRankTile});
        }
        uses[first + tile].rows |= 1 << row;
      }
    }
  }

  std::vector<int32_t> tiles;
  std::vector<TileUse> uses;
};

void list_tiles(int head, std::span<const int32_t> tiles, StepTable& table) {
  const Run run{table.append(tiles), static_cast<int32_t>(tiles.size()), 0};
  table.set_list<Run>(head, {&run, 1});
}

// A narrow program deals its cores out by depth. A wide one only holds more, so it needs fewer sizes.
int round_depth(int program_rows, int needed) {
  const bool is_narrow = program_rows <= kNarrowRows;
  int depth = is_narrow ? 1 : 4;
  while (depth < needed) depth *= is_narrow ? 2 : 4;
  return depth;
}

}  // namespace

LoraPlan::LoraPlan(int rows, int depth, int parts, int cores, TableLayout& layout)
    : rows_(rows),
      depth_(depth),
      parts_(parts),
      factor_lists_(is_narrow() ? 0 : lesser(cores, factors())),
      first_factor_(layout.reserve(is_narrow() ? 2 * factors() + (kNarrowRows + 1) * kWordsOf<Span> : 0)),
      first_head_(layout.reserve((factor_lists_ + 2 * blocks()) * kWordsOf<ListHead>)) {}

bool LoraPlan::is_narrow() const { return rows_ <= kNarrowRows; }

int LoraPlan::depth_for(int program_rows, std::span<const Span> tiles_by_row) {
  int total = 0, most = 0;
  for (const Span tiles : tiles_by_row) {
    total += tiles.size;
    most = greater(most, tiles.size);
  }
  const int needed = program_rows <= kNarrowRows ? ceil_div(total, program_rows) : most;
  return needed == 0 ? 0 : round_depth(program_rows, needed);
}

std::vector<int> LoraPlan::depths_for(int program_rows, int most_tiles) {
  std::vector<int> depths{round_depth(program_rows, 1)};
  while (depths.back() < most_tiles) depths.push_back(round_depth(program_rows, depths.back() + 1));
  return depths;
}

void LoraPlan::write(std::span<const Span> tiles_by_row, StepTable& table) const {
  require(std::ssize(tiles_by_row) <= rows_ && depth_for(rows_, tiles_by_row) <= depth_,
          "a step's adapters do not fit a program for {} rows of {} rank tiles", rows_, depth_);
  is_narrow() ? write_narrow(tiles_by_row, table) : write_wide(tiles_by_row, table);
}

void LoraPlan::write_narrow(std::span<const Span> tiles_by_row, StepTable& table) const {
  std::vector<int32_t> tiles;
  for (int row = 0, factor = 0; row < std::ssize(tiles_by_row); ++row) {
    const Span mine = tiles_by_row[row];
    table.set(row_tiles() + row * kWordsOf<Span>, Span{static_cast<int>(tiles.size()), mine.size});
    for (int tile = mine.begin; tile < mine.end(); ++tile) {
      tiles.push_back(tile);
      for (int part = 0; part < parts_; ++part, ++factor) {
        table.set(factor_group(factor), tile * parts_ + part);
        table.set(factor_row(factor), row);
      }
    }
  }
  table.set(row_tiles() + kNarrowRows * kWordsOf<Span>, Span{0, static_cast<int>(tiles.size())});
  list_tiles(tile_list(0), tiles, table);
}

void LoraPlan::write_wide(std::span<const Span> tiles_by_row, StepTable& table) const {
  std::vector<std::vector<BlockFactor>> dealt(factor_lists_);
  for (int block = 0, factor = 0; block < blocks(); ++block) {
    const auto [tiles, uses] = BlockTiles(tiles_by_row, block);
    list_tiles(tile_list(block), tiles, table);
    table.set_list<TileUse>(use_list(block), uses);
    for (size_t index = 0; index < tiles.size(); ++index)
      for (int part = 0; part < parts_; ++part, ++factor) {
        const Run matrix{tiles[index] * parts_ + part, 1, 0};
        const auto [rows, rank] = uses[index];
        dealt[factor % factor_lists_].push_back(
            {matrix, {block, 1, 0}, rows, part * depth_ * kRankTile + rank});
      }
  }
  for (int list = 0; list < std::ssize(dealt); ++list)
    table.set_list<BlockFactor>(factor_list(list), dealt[list]);
}

}  // namespace vdcores
