// Deals a step's sequences over the tasks of a delta rule. Each value head has a task for each of a few
// lanes, and a lane is a list of sequences in the step table.
#pragma once

#include <span>

#include "ops/attention/plan.h"
#include "ops/recurrent/shape.h"

namespace vdcores {

class DeltaPlan {
 public:
  DeltaPlan(const delta::Shape& shape, AttentionMode mode, int rows, int cores, TableLayout& layout);

  /// Sequences in block 0 are padding, as are the rows after the last.
  void write(std::span<const AttentionSequence> sequences, StepTable& table) const;

  const delta::Shape& shape() const { return shape_; }
  int rows() const { return rows_; }
  int lanes() const { return lanes_; }
  int tile_rows() const { return tile_rows_; }
  /// Of one head's query, key and value.
  int tap_rows() const { return 2 * shape_.key_dim + shape_.value_dim; }

  // Word offsets in the step table.
  int piece_list(int lane) const { return piece_lists_ + lane * kWordsOf<ListHead>; }
  int input_list(int lane, int head) const {
    return input_lists_ + (lane * shape_.value_heads + head) * kWordsOf<ListHead>;
  }
  /// A head's two rows of the transposed gates.
  int gate_rows(int head) const { return indices_ + head * indices_of_head(); }
  /// A head's row groups of the convolution's weight.
  int tap_groups(int head) const { return gate_rows(head) + 2; }

 private:
  int indices_of_head() const;
  void write_indices(StepTable& table) const;
  void write_lane(int lane, std::span<const delta::Piece> pieces, StepTable& table) const;

  delta::Shape shape_;
  int rows_, lanes_, tile_rows_;
  int piece_lists_, input_lists_, indices_;
};

}  // namespace vdcores
