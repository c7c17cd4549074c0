// Makes a computed value of an external tensor, which its readers can then have in any type and layout.
#pragma once

#include "ops/gather_rows.h"
#include "ops/tiles.h"

namespace vdcores {

/// `GatherRows` for f32.
struct CopyFloats {
  static constexpr auto kName = "copy_floats";
  struct Args {};

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& /*args*/, Stream<float, Core> x, Sink y) {
    while (x.has_next()) {
      const Tile<float> tile = x.next();
      y.fill(core, tile, [&](int row, int col) { return tile.pair(row, col); });
    }
  }
};

/// All of `source`, which is read as `dtype`; or, if `indices` is a place in the step table, the `rows` rows
/// that it names.
inline Value copy(Graph& graph, const std::string& name, Value source, DType dtype, int rows,
                  int indices = -1) {
  const Value y = graph.result(name, rows, source.cols);
  const auto lower = [=](auto& tasks) {
    each_tile(tasks, y, [&](Span tile_rows, Span cols) {
      const Range from =
          indices < 0
              ? source.at(tile_rows, cols)
              : source.at({indices + tile_rows.begin, tile_rows.size}, cols).gathered({.indexed = true});
      tasks.add({}, from.in_chunks(tile_rows.size, lesser(cols.size, kTileElements)), y.at(tile_rows, cols));
    });
  };
  dtype == DType::kBf16 ? graph.add<GatherRows>(name, lower) : graph.add<CopyFloats>(name, lower);
  return y;
}

}  // namespace vdcores
