#pragma once

#include "ops/map.h"
#include "ops/reduce.h"

namespace vdcores {

struct Softmax {
  static constexpr auto kName = "softmax";
  struct Args {};

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& /*args*/, Held<float> x, Sink y) {
    each_row(core, x.rows, [&](auto& threads, int row) {
      float top = -INFINITY, total = 0;
      threads.each(x.cols, [&](int col) { top = fmaxf(top, x(row, col)); });
      top = threads.max(top);
      threads.each(x.cols, [&](int col) { total += exponential(x(row, col) - top); });
      const float scale = quotient(1, threads.sum(total));
      put_row(threads, y, row, [&](int col) { return exponential(x(row, col) - top) * scale; });
    });
  }
};

#if VD_HOST
/// Of each row. One that is too long to hold is spread over the cores instead.
inline Value softmax(Graph& graph, const std::string& name, Value x) {
  if (x.cols > kLongestHeldRow) {
    const Value top = reduce_rows(graph, name + ".top", Reduction::kMax, x);
    const Value shifted = map(graph, name + ".shifted", Function::kSubtract, x, top);
    const Value weights = map(graph, name + ".weights", Function::kExp, shifted);
    return map(graph, name, Function::kDivide, weights,
               reduce_rows(graph, name + ".total", Reduction::kSum, weights));
  }
  const Value y = graph.result(name, x.rows, x.cols);
  graph.add<Softmax>(name, [=](Tasks<Softmax>& tasks) {
    each_row_block(tasks, x.rows, x.cols,
                   [&](Span rows) { tasks.add({}, x.row_range(rows), y.row_range(rows)); });
  });
  return y;
}
#endif

}  // namespace vdcores
