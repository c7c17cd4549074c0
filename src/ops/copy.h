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

/// Copies a tile of single rows to its own place in an output, or `rows_down` below that.
template <class Core>
VD_DEVICE void copy_by_octets(Core& core, const Tile<bf16>& tile, const Sink::Open& output,
                              int rows_down = 0) {
  constexpr unsigned kDown = 8, kAcross = 32;
  const int first_row = rows_down + tile.first_row, octets = ceil_div(tile.cols, Octet::kSize);
  output.write([&](const Writer& writer) {
    if (!Core::kIsGpu || !writer.is_bf16() || !writer.takes_units(tile.first_col | tile.cols))
      return core.each(tile.rows, octets, [&](int row, int octet) {
        const int col = octet * Octet::kSize;
        writer.put_octet(first_row + row, tile.first_col + col, tile.octet(row, col), tile.cols - col);
      });
    // A warp has four units of eight rows, and so writes whole sectors whether or not those are grouped. Each
    // pair of rows begins at another unit, or they would meet in the banks of shared memory.
    core.each(ceil_div(tile.rows, int{kDown}) * kDown * kAcross, [&](unsigned item) {
      const int row = item / (kDown * kAcross) * kDown + item % kDown;
      if (row >= tile.rows) return;
      const UnitWriter to = writer.units_from(first_row + row, tile.first_col);
      const auto* from = reinterpret_cast<const detail::FourWords*>(tile.data + row * tile.pitch);
      VD_NO_UNROLL
      for (int unit = item / 32 % kDown * 4 + (item / kDown + item % kDown / 2) % 4; unit < octets;
           unit += kAcross)
        to.put(0, unit, from[unit]);
    });
  });
}

/// `GatherRows` for many rows, which is bound by memory.
struct CopyRows {
  static constexpr auto kName = "copy_rows";
  static constexpr int kChunkRows = 8;
  struct Args {};

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& /*args*/, Stream<bf16, Core> x, Sink y) {
    const Sink::Open open(y);
    if constexpr (Core::kIsGpu) x.release_without_fences();
    while (x.has_next()) copy_by_octets(core, x.next(), open);
  }
};

#if VD_HOST
inline void lower_copy_of_rows(Tasks<CopyRows>& tasks, Value source, Value y) {
  constexpr int kRows = CopyRows::kChunkRows;
  const Span blocks{0, ceil_div(y.rows, kRows)};
  const int shares = lesser(blocks.size, tasks.cores()), chunk_cols = lesser(y.cols, kChunkBytes / 2 / kRows);
  for (int share = 0; share < shares; ++share) {
    const Span rows = blocks.part(share, shares).scaled(kRows).clipped(y.rows);
    tasks.add({}, source.row_range(rows).in_chunks(kRows, chunk_cols), y.row_range(rows));
  }
}

/// All of `source`, which is read as `dtype`; or, if `indices` is a place in the step table, the `rows` rows
/// that it names. Where those words point at indices that this run writes, `computed` holds these.
inline Value copy(Graph& graph, const std::string& name, Value source, DType dtype, int rows,
                  int indices = -1, const Range& computed = {}) {
  const Value y = graph.result(name, rows, source.cols);
  if (dtype == DType::kBf16 && indices < 0 && rows >= CopyRows::kChunkRows * graph.machine().cores &&
      graph.machine().tensor_cores) {
    graph.add<CopyRows>(name, [=](Tasks<CopyRows>& tasks) { lower_copy_of_rows(tasks, source, y); });
    return y;
  }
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
