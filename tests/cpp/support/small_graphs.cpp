#include "support/small_graphs.h"

#include <bit>

#include "graph/task_builder.h"
#include "ops/gather_rows.h"
#include "ops/linear/finish.h"

namespace vdcores::testing {
namespace {

std::vector<Region> blocks_of(Value value, Cut cut) {
  constexpr int kUnitCols = 8;
  const int units = ceil_div(value.cols, kUnitCols);
  const int row_blocks = lesser(cut.row_blocks, value.rows), col_blocks = lesser(cut.col_blocks, units);
  std::vector<Region> blocks;
  for (int row = 0; row < row_blocks; ++row)
    for (int col = 0; col < col_blocks; ++col)
      blocks.push_back({Span{0, value.rows}.part(row, row_blocks),
                        Span{0, units}.part(col, col_blocks).scaled(kUnitCols).clipped(value.cols)});
  return blocks;
}

}  // namespace

Value copy(Graph& graph, const std::string& name, Value x, Cut cut) {
  const Value y = graph.result(name, x.rows, x.cols);
  graph.add<GatherRows>(name, [=](Tasks<GatherRows>& tasks) {
    for (const auto [rows, cols] : blocks_of(x, cut))
      tasks.add({}, x.at(rows, cols).in_chunks(cut.chunk_rows, cut.chunk_cols), y.at(rows, cols));
  });
  return y;
}

void copy_on(Graph& graph, int core, const std::string& name, const Range& from, const Range& to) {
  TaskBuilder(graph, core).add<GatherRows>(name, {}, from, to);
}

Value sum(Graph& graph, const std::string& name, Value a, Value b, Cut cut) {
  const Value y = graph.result(name, a.rows, a.cols);
  graph.add<FinishProduct<float>>(name, [=](Tasks<FinishProduct<float>>& tasks) {
    for (const auto [rows, cols] : blocks_of(a, cut))
      tasks.add({.parts = 1,
                 .width = cut.chunk_cols,
                 .row_shift = static_cast<int>(std::bit_width(static_cast<unsigned>(rows.size - 1)))},
                a.at(rows, cols).in_chunks(rows.size, cut.chunk_cols),
                b.at(rows, cols).in_chunks(rows.size, cut.chunk_cols), {}, {}, y.at(rows, cols), {}, {});
  });
  return y;
}

Value bf16_input(Graph& graph, const std::string& name, int rows, int cols) {
  return graph.constant(name, {DType::kBf16, rows, cols});
}

Value weight(Graph& graph, const std::string& name, int rows, int cols) {
  return graph.constant(name, {DType::kBf16, rows, cols, kWeightGroup});
}

void output(Graph& graph, const std::string& name, Value value) {
  graph.export_to(value, graph.argument(name, {DType::kF32, value.rows, value.cols}));
}

}  // namespace vdcores::testing
