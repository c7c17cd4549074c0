#include "ops/recurrent/delta_rule.h"

#include <cstddef>

#include "ops/linear/linear.h"
#include "ops/recurrent/handlers.h"
#include "ops/recurrent/tile_handlers.h"
#include "ops/shape/shape.h"

namespace vdcores {
namespace {

using delta::DeltaRule, delta::DeltaTiles, delta::PrepareDeltaTiles;

/// Adds the operators, whose lowerings each keep a copy of it.
class DeltaLowering {
 public:
  DeltaLowering(Graph& graph, const std::string& name, const DeltaPlan& plan, const DeltaOperands& operands)
      : plan_(plan), in_(operands), transposes_(operands.gates.rows * operands.gates.cols > kMostHeldGates) {
    if (transposes_) in_.gates = transpose(graph, name + ".gates", in_.gates);
    y_ = graph.result(name, plan.rows(), shape().value_heads * shape().value_dim);
  }

  Value add_to(Graph& graph, const std::string& name) const {
    const Value blocks = graph.updated(in_.blocks);
    add_rows(graph, name, blocks);
    if (plan_.most_tiles() > 0)
      add_scan(graph, name + ".tiles", add_preparation(graph, name + ".prepare"), blocks);
    return y_;
  }

 private:
  static constexpr int kMostHeldGates = 4096;

  const delta::Shape& shape() const { return plan_.shape(); }
  delta::Args args_of(int head) const {
    return {shape(), static_cast<int16_t>(head), static_cast<int16_t>(plan_.batch_rows()), transposes_,
            in_.eps};
  }
  static Gather by_pieces(int list, size_t run_byte) {
    return {.list = list,
            .record_words = kWordsOf<delta::Piece>,
            .run_word = static_cast<int>(run_byte / sizeof(int32_t))};
  }
  Range inputs_of(int list, int rows) const {
    return in_.inputs.col_range({0, shape().loaded_cols()})
        .in_chunks(rows, shape().loaded_cols())
        .gathered({.list = list, .record_words = kWordsOf<Run>});
  }
  Range gates_of(int head) const {
    return transposes_ ? in_.gates.row_range({plan_.gate_rows(head), 2}).gathered({.indexed = true})
                       : in_.gates.all();
  }
  Range taps_of(int head) const {
    return in_.taps.row_range(Span{head, 1}.scaled(2 * shape().key_dim + shape().value_dim))
        .in_groups(kWeightGroup);
  }
  Range out_of(int head) const {
    return y_.col_range(Span{head, 1}.scaled(shape().value_dim)).covering(Coverage::kScattered);
  }

  void add_rows(Graph& graph, const std::string& name, Value new_blocks) const {
    graph.add<DeltaRule>(name, [*this, new_blocks](Tasks<DeltaRule>& tasks) {
      const int rows = plan_.batch_rows();
      tasks.need_scratch(rows * int{sizeof(delta::StagedRow)});
      for (int lane = 0; lane < plan_.lanes(); ++lane)
        for (int head = 0; head < shape().value_heads; ++head) {
          const Span cols = Span{head, 1}.scaled(shape().head_floats());
          tasks.add(args_of(head), Range::table(plan_.piece_list(lane)),
                    in_.blocks.col_range(cols)
                        .in_chunks(1, delta::kChunkFloats)
                        .gathered(by_pieces(plan_.piece_list(lane), offsetof(delta::Piece, block))),
                    inputs_of(plan_.input_list(lane, head),
                              rows == 1 ? 1 : lesser(plan_.rows(), rows + delta::kEarlierRows)),
                    gates_of(head), taps_of(head), in_.constants.all(), out_of(head),
                    new_blocks.col_range(cols).covering(Coverage::kSparse));
        }
    });
  }

  Value add_preparation(Graph& graph, const std::string& name) const {
    const Value tiles = graph.result(name, plan_.most_tiles(), shape().value_heads * delta::kPreparedCols);
    graph.add<PrepareDeltaTiles>(name, [*this, tiles](Tasks<PrepareDeltaTiles>& tasks) {
      tasks.need_scratch(sizeof(PrepareDeltaTiles::Scratch));
      for (int share = 0; share < plan_.tile_shares(); ++share)
        for (int head = 0; head < shape().value_heads; ++head)
          tasks.add(args_of(head), Range::table(plan_.tile_list(share)),
                    inputs_of(plan_.tile_input_list(share, head), delta::kTileRows + delta::kEarlierRows),
                    gates_of(head), taps_of(head), in_.constants.all(),
                    tiles.col_range(Span{head, 1}.scaled(delta::kPreparedCols)).covering(Coverage::kSparse));
    });
    return tiles;
  }

  void add_scan(Graph& graph, const std::string& name, Value tiles, Value blocks) const {
    const Value new_blocks = graph.updated(blocks);
    graph.add<DeltaTiles>(name, [*this, tiles, blocks, new_blocks](Tasks<DeltaTiles>& tasks) {
      tasks.need_scratch(sizeof(DeltaTiles::Scratch));
      for (int lane = 0; lane < plan_.lanes(); ++lane)
        for (int head = 0; head < shape().value_heads; ++head) {
          const int list = plan_.long_piece_list(lane);
          const Span cols{head * shape().head_floats(), shape().matrix_floats()};
          tasks.add(args_of(head), Range::table(list),
                    blocks.col_range(cols)
                        .in_chunks(1, delta::kChunkFloats)
                        .gathered(by_pieces(list, offsetof(delta::Piece, block))),
                    tiles.col_range(Span{head, 1}.scaled(delta::kPreparedCols))
                        .in_chunks(1, delta::kPreparedCols)
                        .gathered(by_pieces(list, offsetof(delta::Piece, tiles))),
                    out_of(head), new_blocks.col_range(cols).covering(Coverage::kSparse));
        }
    });
  }

  DeltaPlan plan_;
  DeltaOperands in_;
  bool transposes_;
  Value y_;
};

}  // namespace

Value delta_rule(Graph& graph, const std::string& name, const DeltaPlan& plan,
                 const DeltaOperands& operands) {
  return DeltaLowering(graph, name, plan, operands).add_to(graph, name);
}

}  // namespace vdcores
