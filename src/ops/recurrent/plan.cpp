#include "ops/recurrent/plan.h"

#include <algorithm>
#include <ranges>
#include <utility>
#include <vector>

#include "base/require.h"

namespace vdcores {
namespace {

/// A shorter piece is quicker a row at a time. Of any that is longer, a tile has this many rows on average.
constexpr int kLongRows = 32, kFewestRowsPerTile = 12;

/// The count that leaves the busiest core the least part of a head's work.
int evenest_shares(int heads, int cores, int most) {
  constexpr int kMost = 8;
  return std::ranges::min(std::views::iota(1, lesser(kMost, most) + 1), {}, [&](int shares) {
    return static_cast<double>(ceil_div(heads * shares, cores)) / shares;
  });
}

// Only sequences that decode are all as long. Others could leave a few cores with the tasks of a long one.
int count_lanes(int heads, int cores, AttentionMode mode, int rows) {
  return greater(std::clamp(cores / heads, 1, rows),
                 mode == AttentionMode::kDecode ? evenest_shares(heads, cores, rows) : 1);
}

}  // namespace

DeltaPlan::DeltaPlan(const delta::Shape& shape, AttentionMode mode, int rows, const Machine& machine,
                     TableLayout& layout)
    : shape_(shape),
      rows_(rows),
      lanes_(count_lanes(shape.value_heads, machine.cores, mode, rows)),
      batch_rows_(mode == AttentionMode::kDecode ? 1 : lesser(rows, delta::kBatchRows)),
      most_tiles_(mode == AttentionMode::kCausal && machine.tensor_cores && rows >= kLongRows
                      ? rows / kFewestRowsPerTile
                      : 0),
      tile_shares_(most_tiles_ > 0 ? evenest_shares(shape.value_heads, machine.cores, most_tiles_) : 0),
      lists_(layout.reserve((lanes_ + tile_shares_) * (2 + shape.value_heads) * kWordsOf<ListHead>)),
      indices_(layout.reserve(2 * shape.value_heads)) {}

std::vector<delta::Piece> DeltaPlan::pieces_of(std::span<const AttentionSequence> sequences) const {
  std::vector<delta::Piece> pieces;
  int row = 0, tile = 0;
  for (const AttentionSequence& sequence : sequences) {
    require(sequence.drafts <= shape_.most_drafts && sequence.drafts < sequence.rows,
            "a sequence of {} rows has {} drafts, and its recurrent state has room for {}", sequence.rows,
            sequence.drafts, shape_.most_drafts);
    const bool is_long =
        most_tiles_ > 0 && sequence.rows >= kLongRows && sequence.drafts == 0 && sequence.block > 0;
    const int tiles = is_long ? ceil_div(sequence.rows - delta::kEarlierRows, delta::kTileRows) : 0;
    // The row before the drafts waits in the log too, so that a step that verifies them is one batch.
    const int settled_rows = sequence.rows - (sequence.drafts > 0 ? sequence.drafts + 1 : 0);
    pieces.push_back({{sequence.block, sequence.block > 0 ? 1 : 0, 0},
                      {tile, tiles, 0},
                      row,
                      sequence.rows,
                      settled_rows,
                      sequence.position});
    row += sequence.rows, tile += tiles;
  }
  if (row < rows_) pieces.push_back({.block = {}, .tiles = {}, .first_row = row, .rows = rows_ - row});
  return pieces;
}

void DeltaPlan::write(std::span<const AttentionSequence> sequences, StepTable& table) const {
  std::vector<delta::Piece> pieces = pieces_of(sequences);
  write_tiles(pieces, table);

  // The longest first, each to the lane that has least. In the time of one row, as it goes alone:
  const auto cost = [](const delta::Piece& piece) {
    constexpr int kMatrix = 6, kTile = 2;
    return piece.block.count * kMatrix +
           (piece.tiles.count > 0 ? 2 * kMatrix + kTile * piece.tiles.count : piece.block.count * piece.rows);
  };
  std::ranges::sort(pieces, {},
                    [&](const delta::Piece& one) { return std::pair{-cost(one), one.first_row}; });
  std::vector<std::vector<delta::Piece>> lanes(lanes_);
  std::vector<int> costs(lanes_);
  for (const delta::Piece& piece : pieces) {
    const auto least = std::ranges::min_element(costs);
    lanes[least - costs.begin()].push_back(piece);
    *least += cost(piece);
  }
  for (int lane = 0; lane < lanes_; ++lane) write_lane(lane, std::move(lanes[lane]), table);
  write_indices(table);
}

void DeltaPlan::write_lane(int lane, std::vector<delta::Piece> pieces, StepTable& table) const {
  table.set_list<delta::Piece>(piece_list(lane), pieces);
  std::vector<Run> runs;
  for (const delta::Piece& piece : pieces)
    for (int row = 0, end = 0; piece.block.count > 0 && row < piece.rows; row = piece.row_after(end)) {
      end = piece.batch_end(row, batch_rows_);
      const int first = delta::Piece::first_loaded(row);
      for (int part = 0; part < delta::kConvolved; ++part)
        runs.push_back({piece.first_row + first, end - first, part});
      if (!piece.is_only_logged(row)) runs.push_back({piece.first_row + row, end - row, delta::kGate});
    }
  write_inputs(lane, runs, table);
  std::erase_if(pieces, [](const delta::Piece& piece) { return piece.tiles.count == 0; });
  table.set_list<delta::Piece>(long_piece_list(lane), pieces);
}

void DeltaPlan::write_tiles(std::span<const delta::Piece> pieces, StepTable& table) const {
  std::vector<delta::TileRecord> tiles;
  for (const delta::Piece& piece : pieces)
    for (int tile = 0; tile < piece.tiles.count; ++tile) {
      const int row = delta::kEarlierRows + tile * delta::kTileRows;
      tiles.push_back(
          {piece.first_row + row, lesser(delta::kTileRows, piece.rows - row), piece.tiles.first + tile});
    }
  for (int share = 0; share < tile_shares_; ++share) {
    const Span part = Span{0, static_cast<int>(tiles.size())}.part(share, tile_shares_);
    const auto mine = std::span<const delta::TileRecord>(tiles).subspan(part.begin, part.size);
    table.set_list(tile_list(share), mine);
    std::vector<Run> runs;
    for (const delta::TileRecord& tile : mine) {
      for (int convolved = 0; convolved < delta::kConvolved; ++convolved)
        runs.push_back({tile.first_row - delta::kEarlierRows, tile.rows + delta::kEarlierRows, convolved});
      runs.push_back({tile.first_row, tile.rows, delta::kGate});
    }
    write_inputs(lanes_ + share, runs, table);
  }
}

void DeltaPlan::write_inputs(int group, std::span<const Run> runs, StepTable& table) const {
  std::vector<Run> placed(runs.begin(), runs.end());
  for (int head = 0; head < shape_.value_heads; ++head) {
    int columns[delta::kParts];
    for (int part = 0; part < delta::kParts; ++part)
      columns[part] = shape_.col_of(part, head) - shape_.skipped_cols(part);
    for (size_t run = 0; run < runs.size(); ++run) placed[run].column = columns[runs[run].column];
    table.set_list<Run>(input_list(group, head), placed);
  }
}

void DeltaPlan::write_indices(StepTable& table) const {
  for (int head = 0, word = indices_; head < shape_.value_heads; ++head) {
    table.set(word++, head);
    table.set(word++, shape_.value_heads + head);
  }
}

}  // namespace vdcores
