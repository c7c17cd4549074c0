#pragma once

#include "ops/operator.h"

namespace vdcores {

/// The memory core does the picking, so the handler only passes rows on.
struct GatherRows {
  static constexpr auto kName = "gather_rows";
  struct Args {};

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& /*args*/, Stream<bf16, Core> picked, Sink y) {
    while (picked.has_next()) {
      const Tile<bf16> tile = picked.next();
      y.fill(core, tile, [&](int row, int col) { return tile.pair(row, col); });
    }
  }
};

#if VD_HOST
/// The rows of `source` that the `count` words of the step table from `indices` on name.
inline Value gather_rows(Graph& graph, const std::string& name, Value source, int indices, int count) {
  const Value y = graph.result(name, count, source.cols);
  graph.add<GatherRows>(name, [=](Tasks<GatherRows>& tasks) {
    constexpr int kChunkCols = 1024;
    const int row_blocks = lesser(count, tasks.cores());
    const int width = row_blocks * ceil_div(y.cols, kChunkCols) <= tasks.cores() ? kChunkCols : y.cols;
    for (int block = 0; block < row_blocks; ++block)
      for (int col = 0; col < y.cols; col += width) {
        const Span rows = Span{0, count}.part(block, row_blocks), cols = Span{col, width}.clipped(y.cols);
        const Range picked = source.at({indices + rows.begin, rows.size}, cols).gathered({.indexed = true});
        tasks.add({}, picked.in_chunks(1, kChunkCols), y.at(rows, cols));
      }
  });
  return y;
}
#endif

}  // namespace vdcores
