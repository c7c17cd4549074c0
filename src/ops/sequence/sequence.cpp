#include "ops/sequence/sequence.h"

#include "ops/tiles.h"

namespace vdcores {

Value rope(Graph& graph, const std::string& name, Value x, Value frequencies, int head_dim, float scale,
           RowTable table) {
  require(head_dim > 0 && head_dim % Octet::kSize == 0 && head_dim <= kTileElements && x.cols % head_dim == 0,
          "{}: a head's size must be a multiple of 8, up to {}, that divides the {} columns of '{}', not {}",
          name, kTileElements, x.cols, graph.name_of(x), head_dim);
  require(2 * frequencies.cols <= head_dim, "{}: {} frequencies are too many for heads of {}", name,
          frequencies.cols, head_dim);
  const Value y = graph.result(name, x.rows, x.cols);
  graph.add<RotateHeads>(name, [=](Tasks<RotateHeads>& tasks) {
    // A few rows are spread over the cores by heads.
    const int width = x.rows <= kNarrowRows ? head_dim : lesser(x.cols, kTileElements / head_dim * head_dim);
    const int height = kTileElements / width;
    for (int row = 0; row < x.rows; row += height)
      for (int col = 0; col < x.cols; col += width) {
        const Span rows = Span{row, height}.clipped(x.rows), cols = Span{col, width}.clipped(x.cols);
        tasks.add({head_dim, scale}, Range::table(table.records + row * kWordsOf<RowInSequence>, rows.size),
                  x.at(rows, cols), frequencies.all(), y.at(rows, cols));
      }
  });
  return y;
}

Value grow_queries(Graph& graph, const std::string& name, Value qkv, GrowQueries::Args how, RowTable table) {
  const Value y = graph.result(name, qkv.rows, qkv.cols);
  graph.add<GrowQueries>(name, [=](Tasks<GrowQueries>& tasks) {
    each_tile(tasks, y, [&](Span rows, Span cols) {
      GrowQueries::Args args = how;
      args.first_col = cols.begin;
      tasks.add(args, Range::table(table.records + rows.begin * kWordsOf<RowInSequence>, rows.size),
                qkv.at(rows, cols), y.at(rows, cols));
    });
  });
  return y;
}

Value previous_rows(Graph& graph, const std::string& name, Value x, Value blocks, RowTable table) {
  require(x.cols % 2 == 0, "{}: '{}' must have an even number of columns, not {}", name, graph.name_of(x),
          x.cols);
  const Value y = graph.result(name, x.rows, x.cols), after = graph.updated(blocks);
  graph.add<ShiftRows>(name, [=](Tasks<ShiftRows>& tasks) {
    constexpr int kWidth = 64;
    const int height = lesser(x.rows, kTileElements / kWidth);
    for (int col = 0; col < x.cols; col += kWidth) {
      const Span cols = Span{col, kWidth}.clipped(x.cols);
      tasks.add({}, Range::table(table.records, x.rows),
                blocks.at({table.blocks, x.rows}, cols).gathered({.indexed = true}).in_chunks(height, kWidth),
                x.col_range(cols).in_chunks(height, kWidth), y.col_range(cols),
                after.col_range(cols).covering(Coverage::kSparse));
    }
  });
  return y;
}

}  // namespace vdcores
