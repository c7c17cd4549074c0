#include "ops/recurrent/plan.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/require.h"
#include "ops/formats/format.h"

namespace vdcores {

DeltaPlan::DeltaPlan(const delta::Shape& shape, AttentionMode mode, int rows, int cores, TableLayout& layout)
    : shape_(shape),
      rows_(rows),
      lanes_(std::clamp(cores / shape.value_heads, 1, rows)),
      tile_rows_(mode == AttentionMode::kDecode ? 1 : lesser(rows, delta::kTileRows)),
      piece_lists_(layout.reserve(lanes_ * kWordsOf<ListHead>)),
      input_lists_(layout.reserve(lanes_ * shape.value_heads * kWordsOf<ListHead>)),
      indices_(layout.reserve(shape.value_heads * indices_of_head())) {}

int DeltaPlan::indices_of_head() const { return 2 + tap_rows() / kWeightGroup; }

void DeltaPlan::write(std::span<const AttentionSequence> sequences, StepTable& table) const {
  std::vector<delta::Piece> pieces;
  int row = 0;
  for (const AttentionSequence& sequence : sequences) {
    require(sequence.drafts <= shape_.most_drafts && sequence.drafts < sequence.rows,
            "a sequence of {} rows has {} drafts, and its recurrent state has room for {}", sequence.rows,
            sequence.drafts, shape_.most_drafts);
    // The row before the drafts waits in the log too, so that a step that verifies them is one tile.
    const int settled_rows = sequence.rows - (sequence.drafts > 0 ? sequence.drafts + 1 : 0);
    pieces.push_back({{sequence.block, sequence.block > 0 ? 1 : 0, 0},
                      row,
                      sequence.rows,
                      settled_rows,
                      sequence.position});
    row += sequence.rows;
  }
  if (row < rows_) pieces.push_back({.block = {}, .first_row = row, .rows = rows_ - row});

  // The longest first, each to the lane that has least. Moving a matrix takes about as long as two tiles.
  const auto cost = [](const delta::Piece& piece) {
    return piece.block.count * (2 + ceil_div(piece.rows, delta::kTileRows));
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
  for (int lane = 0; lane < lanes_; ++lane) write_lane(lane, lanes[lane], table);
  write_indices(table);
}

void DeltaPlan::write_lane(int lane, std::span<const delta::Piece> pieces, StepTable& table) const {
  constexpr int kParts = delta::kGate + 1;
  table.set_list(piece_list(lane), pieces);
  std::vector<Run> runs;
  for (const delta::Piece& piece : pieces)
    for (int row = 0, end = 0; piece.block.count > 0 && row < piece.rows; row = end) {
      end = piece.tile_end(row, tile_rows_);
      for (int part = 0; part < kParts; ++part) {
        const int first = part == delta::kGate ? row : delta::Piece::first_loaded(row);
        runs.push_back({piece.first_row + first, end - first, 0});
      }
    }
  for (int head = 0; head < shape_.value_heads; ++head) {
    for (int part = 0; part < kParts; ++part) {
      const int column = shape_.col_of(part, head) - shape_.skipped_cols(part);
      for (size_t run = part; run < runs.size(); run += kParts) runs[run].column = column;
    }
    table.set_list<Run>(input_list(lane, head), runs);
  }
}

void DeltaPlan::write_indices(StepTable& table) const {
  for (int head = 0, word = indices_; head < shape_.value_heads; ++head) {
    table.set(word++, head);
    table.set(word++, shape_.value_heads + head);
    for (int part = 0; part < delta::kConvolved; ++part)
      for (int col = 0; col < shape_.dim_of(part); col += kWeightGroup)
        table.set(word++, (shape_.col_of(part, head) + col) / kWeightGroup);
  }
}

}  // namespace vdcores
