// An RMS norm that follows a block instead of preceding it, with the residual.
#pragma once

#include "ops/linear/linear.h"
#include "ops/rms_norm.h"

namespace vdcores {

/// (rms_norm(x, gain) + add) * factor, for some columns. `x` has whole rows, which their squares need. The
/// addend comes through one of two ports.
struct AddNorm {
  static constexpr auto kName = "add_norm";
  struct Args {
    float eps;
    int first_col;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Stream<bf16, Core> x, Stream<float, Core> add_rows,
                      Held<float> add_row, Held<bf16> gain, Held<bf16> factor, Sink y) {
    const float last = factor ? float{factor(0, 0)} : 1;
    while (x.has_next()) {
      const Tile<bf16> row = x.next();
      const float scale = norm_factor(core, row, args.eps);
      const Tile<float> addend = add_row ? Tile<float>(add_row) : add_rows.next();
      y.fill_by_octets(core, {{row.first_row, 1}, {0, y.cols()}}, [&](int /*row*/, int col) {
        const Octet normed = zip(row.octet(0, args.first_col + col), gain.octet(0, col),
                                 [&](Pair value, Pair by) { return value * scale * by; });
        return zip(normed, addend.octet(0, col), [&](Pair a, Pair b) { return (a + b) * last; });
      });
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
    const int octets = x.cols / Octet::kSize;
    const int col_blocks = greater(ceil_div(x.cols * int{sizeof(float)}, kChunkBytes),
                                   lesser(lesser(tasks.cores() / x.rows, kMostBlocks), octets));
    const int row_blocks = holds_addend ? x.rows : lesser(x.rows, greater(1, tasks.cores() / col_blocks));
    for (int row_block = 0; row_block < row_blocks; ++row_block)
      for (int col_block = 0; col_block < col_blocks; ++col_block) {
        const Span rows = Span{0, x.rows}.part(row_block, row_blocks),
                   cols = Span{0, octets}.part(col_block, col_blocks).scaled(Octet::kSize);
        const Range addend = add.at(rows, cols);
        tasks.add({eps, cols.begin}, x.row_range(rows).in_chunks(1, x.cols),
                  holds_addend ? Range{} : addend.in_chunks(1, cols.size), holds_addend ? addend : Range{},
                  gain.col_range(cols), factor.all(), y.at(rows, cols));
      }
  });
  return y;
}
#endif

}  // namespace vdcores
