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

#if VD_HOST
/// All of `source`, which is read as `dtype`; or, if `indices` is a place in the step table, the `rows` rows
/// that it names. Where those words point at indices that this run writes, `computed` holds these.
inline Value copy(Graph& graph, const std::string& name, Value source, DType dtype, int rows,
                  int indices = -1, const Range& computed = {}) {
  const Value y = graph.result(name, rows, source.cols);
  const auto lower = [=](auto& tasks) {
    const auto add = [&](Span to_rows, Span cols) {
      const int chunk_rows = lesser(to_rows.size, kNarrowRows);
      const int chunk_cols = lesser(cols.size, kTileElements / chunk_rows / kWeightGroup * kWeightGroup);
      const int computed_at = computed.value < 0 ? -1 : computed.region.cols.begin + to_rows.begin;
      const Range from = indices < 0
                             ? source.at(to_rows, cols)
                             : source.at({indices + to_rows.begin, to_rows.size}, cols)
                                   .gathered({.indexed = true, .computed_at = computed_at}, computed.value);
      tasks.add({}, from.in_chunks(chunk_rows, chunk_cols), y.at(to_rows, cols));
    };
    if (rows <= kNarrowRows) return each_tile(tasks, y, add);
    // A stream has no limit of size, so one task takes all the rows that `each_tile` would give its core.
    const int shares = lesser(rows, tasks.cores());
    for (int share = 0; share < shares; ++share) add(Span{0, rows}.part(share, shares), {0, y.cols});
  };
  dtype == DType::kBf16 ? graph.add<GatherRows>(name, lower) : graph.add<CopyFloats>(name, lower);
  return y;
}
#endif

}  // namespace vdcores
