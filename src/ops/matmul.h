// A product of two activations. The compiler stores a computed value in whatever form its reader asks for,
// so `linear` takes one as its weight. All that is left to do here is to turn and pad the operands.
#pragma once

#include "ops/linear/linear.h"

namespace vdcores {

/// Copies a tile, perhaps transposed, and fills the rest of a larger output with zeros.
struct Arrange {
  static constexpr auto kName = "arrange";
  struct Args {
    bool transposes;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Held<bf16> x, Sink y) {
    const auto at = [&](int row, int col) { return row < x.rows && col < x.cols ? float{x(row, col)} : 0; };
    y.fill(core, [&](int row, int col) {
      return args.transposes ? Pair{at(col, row), at(col + 1, row)} : Pair{at(row, col), at(row, col + 1)};
    });
  }
};

#if VD_HOST
/// x or its transpose, with columns of zeros up to the next multiple of 16.
inline Value as_factor(Graph& graph, const std::string& name, Value x, bool transposes) {
  if (!transposes && x.cols % 16 == 0) return x;
  const Value y =
      graph.result(name, transposes ? x.cols : x.rows, round_up(transposes ? x.rows : x.cols, 16));
  graph.add<Arrange>(name, [=](Tasks<Arrange>& tasks) {
    constexpr int kSide = 64;
    for (int row = 0; row < x.rows; row += kSide)
      for (int col = 0; col < x.cols; col += kSide) {
        const Span rows{row, kSide}, cols{col, kSide};
        tasks.add(
            {transposes}, x.at(rows.clipped(x.rows), cols.clipped(x.cols)),
            y.at((transposes ? cols : rows).clipped(y.rows), (transposes ? rows : cols).clipped(y.cols)));
      }
  });
  return y;
}

/// a times b, or times the transpose of b.
inline Value matmul(Graph& graph, const std::string& name, Value a, Value b, bool transpose_b) {
  require(a.cols == (transpose_b ? b.cols : b.rows), "{}: '{}' has {} columns, but '{}' has {} {}", name,
          graph.name_of(a), a.cols, graph.name_of(b), transpose_b ? b.cols : b.rows,
          transpose_b ? "columns" : "rows");
  const Value left = as_factor(graph, name + ".left", a, false);
  return linear(graph, name, left, as_factor(graph, name + ".right", b, !transpose_b));
}
#endif

}  // namespace vdcores
