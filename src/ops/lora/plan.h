#pragma once

#include <span>
#include <vector>

#include "base/layout.h"
#include "graph/step_table.h"
#include "ops/lora/records.h"

namespace vdcores {

/// Where a step table says which adapters a projection applies to which rows. Projections of one kind
/// share a plan in all layers.
///
/// A step gives each row its tiles in the pools, or none. A narrow program has room for `depth` tiles a
/// row on average, and a wide one for `depth` in every row.
class LoraPlan {
 public:
  LoraPlan(int rows, int depth, int parts, int cores, TableLayout& layout);

  /// The least of a few depths at which a program of `program_rows` takes these rows; 0 if they have no
  /// tiles.
  static int depth_for(int program_rows, std::span<const Span> tiles_by_row);

  /// All that `depth_for` can give, but 0, if no row has more than `most_tiles`.
  static std::vector<int> depths_for(int program_rows, int most_tiles);

  int rows() const { return rows_; }
  int depth() const { return depth_; }
  int parts() const { return parts_; }
  bool is_narrow() const;
  int blocks() const { return ceil_div(rows_, lora::kBlockRows); }

  /// A factor is one part of one tile. A narrow program has room for this many, each for one row, by tile and
  /// then part.
  int factors() const { return rows_ * depth_ * parts_; }
  /// Words that give a narrow program's factors their row group in the down pool, and their row.
  int factor_group(int index) const { return first_factor_ + index; }
  int factor_row(int index) const { return first_factor_ + factors() + index; }
  /// A `Span` of the tile list for each of `kNarrowRows` rows, and then all of the list.
  int row_tiles() const { return factor_row(factors()); }
  /// A wide program has lists of `BlockFactor`s instead.
  int factor_lists() const { return factor_lists_; }
  int factor_list(int index) const { return first_head_ + index * kWordsOf<ListHead>; }
  /// A list of one `Run`, which indexes the tiles that a block's rows use.
  int tile_list(int block) const { return factor_list(factor_lists_ + 2 * block); }
  /// In a wide program, a `TileUse` for each of those.
  int use_list(int block) const { return tile_list(block) + kWordsOf<ListHead>; }

  /// Rows past those given have no adapter.
  void write(std::span<const Span> tiles_by_row, StepTable& table) const;

 private:
  void write_narrow(std::span<const Span> tiles_by_row, StepTable& table) const;
  void write_wide(std::span<const Span> tiles_by_row, StepTable& table) const;

  int rows_, depth_, parts_;
  int factor_lists_;
  int first_factor_, first_head_;
};

}  // namespace vdcores
