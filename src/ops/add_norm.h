// An RMS norm that follows a block instead of preceding it, with the residual.
#pragma once

#include "ops/linear/linear.h"

namespace vdcores {

/// (rms_norm(x, gain) + add) * factor, for some columns. `x` has whole rows, which their squares need; a lone
/// row may come in several chunks. The addend comes through one of two ports.
struct AddNorm {
  static constexpr auto kName = "add_norm";
  /// Polling for its results where they exceed 64 KB costs gemma-4-31b 4% at batch 8.
  static constexpr bool kPrefersCounters = true;
  struct Args {
    float eps;
    float inverse_cols;
    int first_col;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Stream<bf16, Core> x, Stream<float, Core> add_rows,
                      Held<float> add_row, Held<bf16> gain, Held<bf16> factor, Sink y) {
    const float last = factor ? float{factor(0, 0)} : 1;
    bf16* own = core.template scratch<bf16>();
    while (x.has_next()) {
      float squares = 0;
      Tile<bf16> part;
      do {
        part = x.next();
        core.each(part.cols / Octet::kSize, [&](int octet) {
          const Octet values = part.octet(0, octet * Octet::kSize);
          squares += sum_of_squares(values);
          const int col = part.first_col + octet * Octet::kSize - args.first_col;
          if (col >= 0 && col < y.cols()) store_octet(own + col, values);
        });
      } while (part.first_col + part.cols < x.cols());
      const float scale = rms_factor(core.sum(squares), args.inverse_cols, args.eps);
      const Tile<float> addend = add_row ? Tile<float>(add_row) : add_rows.next();
      y.fill_by_octets(core, {{part.first_row, 1}, {0, y.cols()}}, [&](int /*row*/, int col) {
        const Octet normed = zip(load_octet(own + col), gain.octet(0, col),
                                 [&](Pair value, Pair by) { return value * scale * by; });
        return zip(normed, addend.octet(0, col), [&](Pair a, Pair b) { return (a + b) * last; });
      });
      if (x.has_next()) core.sync();
    }
  }
};

#if VD_HOST
/// `factor` is one number, or none.
inline Value add_norm(Graph& graph, const std::string& name, Value x, Value gain, float eps, Value add,
                      Value factor) {
  const Value y = graph.result(name, x.rows, x.cols);
  graph.add<AddNorm>(name, [=](Tasks<AddNorm>& tasks) {
    // Every block of columns reads all of x again, so few rows take only a few cores each.
    constexpr int kMostBlocks = 8;
    // A second stream would be on the bulk flow, where the next weights would wait behind it.
    const bool holds_addend = x.rows <= kMostNarrowRows;
    // Then a task has one row. In short chunks, all of the small flow's warps poll it at once, and its slots
    // need not grow at the cost of the weights'.
    constexpr int kPolledCols = 2048;
    const int chunk_cols = holds_addend ? lesser(kPolledCols, x.cols) : x.cols;
    const int octets = x.cols / Octet::kSize;
    const int col_blocks = greater(ceil_div(x.cols * int{sizeof(float)}, kChunkBytes),
                                   lesser(lesser(tasks.cores() / x.rows, kMostBlocks), octets));
    const int row_blocks = holds_addend ? x.rows : lesser(x.rows, greater(1, tasks.cores() / col_blocks));
    tasks.need_scratch(ceil_div(octets, col_blocks) * kUnitBytes);
    for (int row_block = 0; row_block < row_blocks; ++row_block)
      for (int col_block = 0; col_block < col_blocks; ++col_block) {
        const Span rows = Span{0, x.rows}.part(row_block, row_blocks),
                   cols = Span{0, octets}.part(col_block, col_blocks).scaled(Octet::kSize);
        const Range addend = add.at(rows, cols);
        tasks.add({eps, 1.0F / static_cast<float>(x.cols), cols.begin},
                  x.row_range(rows).in_chunks(1, chunk_cols),
                  holds_addend ? Range{} : addend.in_chunks(1, cols.size), holds_addend ? addend : Range{},
                  gain.col_range(cols), factor.all(), y.at(rows, cols));
      }
  });
  return y;
}
#endif

}  // namespace vdcores
