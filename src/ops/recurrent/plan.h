// Deals a step's sequences over the tasks of a delta rule. Each value head has a task for each of a few
// lanes, and a lane is a list of sequences in the step table.
#pragma once

#include <span>
#include <vector>

#include "ops/attention/plan.h"
#include "ops/recurrent/shape.h"

namespace vdcores {

class DeltaPlan {
 public:
  DeltaPlan(const delta::Shape& shape, AttentionMode mode, int rows, const Machine& machine,
            TableLayout& layout);

  /// Sequences in block 0 are padding, as are the rows after the last.
  void write(std::span<const AttentionSequence> sequences, StepTable& table) const;

  const delta::Shape& shape() const { return shape_; }
  int rows() const { return rows_; }
  int lanes() const { return lanes_; }
  int batch_rows() const { return batch_rows_; }
  /// Of one head, however the rows belong to sequences. With none, all rows go one at a time.
  int most_tiles() const { return most_tiles_; }
  /// Each head has so many tasks that prepare tiles.
  int tile_shares() const { return tile_shares_; }

  // Word offsets in the step table.
  int piece_list(int lane) const { return list(lane, 0); }
  int long_piece_list(int lane) const { return list(lane, 1); }
  int input_list(int lane, int head) const { return list(lane, 2 + head); }
  int tile_list(int share) const { return list(lanes_ + share, 0); }
  int tile_input_list(int share, int head) const { return input_list(lanes_ + share, head); }
  /// A head's two rows of the transposed gates.
  int gate_rows(int head) const { return indices_ + 2 * head; }

 private:
  int list(int group, int index) const {
    return lists_ + (group * (2 + shape_.value_heads) + index) * kWordsOf<ListHead>;
  }
  std::vector<delta::Piece> pieces_of(std::span<const AttentionSequence> sequences) const;
  void write_indices(StepTable& table) const;
  void write_lane(int lane, std::vector<delta::Piece> pieces, StepTable& table) const;
  void write_tiles(std::span<const delta::Piece> pieces, StepTable& table) const;
  /// A run's column is its `delta::Part`, which each head's list turns into a place.
  void write_inputs(int group, std::span<const Run> runs, StepTable& table) const;

  delta::Shape shape_;
  int rows_, lanes_, batch_rows_, most_tiles_, tile_shares_;
  int lists_, indices_;
};

}  // namespace vdcores
