#include "ops/recurrent/delta_rule.h"

#include <algorithm>
#include <cstddef>
#include <ranges>
#include <utility>

#include "ops/linear/linear.h"
#include "ops/recurrent/handlers.h"
#include "ops/shape/shape.h"

namespace vdcores {
namespace {

// The gates' narrow product has a few tiles, and would make its cores the last to finish the large one after
// it. So it gets the cores that the other can best spare. Its tiles count twice, since they stay in bf16.
void set_gates_apart(Graph& graph, Value inputs, Value gates) {
  constexpr int kFewestCores = 16;
  const std::vector<Node>& nodes = graph.nodes();
  const int large = static_cast<int>(nodes.size()) - 1, small = large - 1, cores = graph.machine().cores;
  if (inputs.rows > narrow_rows(graph.machine(), graph.schedule()) || cores < kFewestCores || small < 0 ||
      nodes[large].name != graph.name_of(inputs) || nodes[small].name != graph.name_of(gates))
    return;
  const int apart = std::ranges::min(std::views::iota(1, cores / 4), {}, [&](int count) {
    const int each = 2 * ceil_div(gates.cols, kWeightGroup * count);
    return std::pair{greater(each, ceil_div(inputs.cols, kWeightGroup * (cores - count))), each};
  });
  graph.confine({small, 1}, {cores - apart, apart});
  graph.confine({large, 1}, {0, cores - apart});
}

}  // namespace

Value delta_rule(Graph& graph, const std::string& name, const DeltaPlan& plan,
                 const DeltaOperands& operands) {
  using Handler = DeltaRule<1>;
  constexpr int kMostHeldGates = 4096;
  const delta::Shape& shape = plan.shape();
  set_gates_apart(graph, operands.inputs, operands.gates);
  const bool transposes = operands.gates.rows * operands.gates.cols > kMostHeldGates;
  const Value gates = transposes ? transpose(graph, name + ".gates", operands.gates) : operands.gates;
  const Value y = graph.result(name, plan.rows(), shape.value_heads * shape.value_dim);
  const Value new_blocks = graph.updated(operands.blocks);

  const auto lower = [=, in = operands](Tasks<Handler>& tasks) {
    tasks.need_scratch(
        static_cast<int>(sizeof(delta::StagedTaps) + plan.tile_rows() * sizeof(delta::StagedRow)));
    const int loaded_rows =
        plan.tile_rows() == 1 ? 1 : lesser(plan.rows(), plan.tile_rows() + delta::kTaps - 1);
    for (int lane = 0; lane < plan.lanes(); ++lane)
      for (int16_t head = 0; head < shape.value_heads; ++head) {
        const Span block_cols = Span{head, 1}.scaled(shape.head_floats());
        const Gather pieces{.list = plan.piece_list(lane),
                            .record_words = kWordsOf<delta::Piece>,
                            .run_word = offsetof(delta::Piece, block) / sizeof(int32_t)};
        tasks.add(
            {shape, head, static_cast<int16_t>(plan.tile_rows()), transposes, in.eps},
            Range::table(pieces.list),
            in.blocks.col_range(block_cols).in_chunks(1, delta::kChunkFloats).gathered(pieces),
            in.inputs.col_range({0, shape.loaded_cols()})
                .in_chunks(loaded_rows, shape.loaded_cols())
                .gathered({.list = plan.input_list(lane, head), .record_words = kWordsOf<Run>}),
            transposes ? gates.row_range({plan.gate_rows(head), 2}).gathered({.indexed = true}) : gates.all(),
            in.taps.row_range({plan.tap_groups(head), plan.tap_rows()})
                .in_groups(kWeightGroup)
                .gathered({.indexed = true, .whole_groups = true}),
            in.constants.all(),
            y.col_range(Span{head, 1}.scaled(shape.value_dim)).covering(Coverage::kScattered),
            new_blocks.col_range(block_cols).covering(Coverage::kSparse));
      }
  };
  const bool one_at_a_time = plan.tile_rows() == 1 || graph.schedule().deterministic;
  graph.add<Handler>(name, lower,
                     one_at_a_time ? handler_name<Handler>() : handler_name<DeltaRule<delta::kTileRows>>());
  return y;
}

}  // namespace vdcores
