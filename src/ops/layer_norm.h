#pragma once

#include "ops/map.h"
#include "ops/reduce.h"

namespace vdcores {

struct LayerNorm {
  static constexpr auto kName = "layer_norm";
  struct Args {
    float eps;
    float inverse_cols;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Held<float> x, Held<float> gain, Held<float> bias,
                      Sink y) {
    each_row(core, x.rows, [&](auto& threads, int row) {
      // Two passes, since a large mean would cancel the variance of one.
      float total = 0, squares = 0;
      threads.each(x.cols, [&](int col) { total += x(row, col); });
      const float mean = threads.sum(total) * args.inverse_cols;
      threads.each(x.cols, [&](int col) { squares += (x(row, col) - mean) * (x(row, col) - mean); });
      const float scale = inverse_sqrt(threads.sum(squares) * args.inverse_cols + args.eps);
      put_row(threads, y, row, [&](int col) {
        return (x(row, col) - mean) * scale * gain(0, col) + (bias ? bias(0, col) : 0);
      });
    });
  }
};

#if VD_HOST
/// Of each row; `bias` may be none. A row that is too long to hold is spread over the cores instead.
inline Value layer_norm(Graph& graph, const std::string& name, Value x, Value gain, Value bias, float eps) {
  for (const Value row : {gain, bias ? bias : gain})
    require(row.rows == 1 && row.cols == x.cols,
            "{}: '{}' is {} x {}, and should be 1 x {} like a row of '{}'", name, graph.name_of(row),
            row.rows, row.cols, x.cols, graph.name_of(x));
  if (x.cols > kLongestHeldRow) {
    const Value mean = reduce_rows(graph, name + ".mean", Reduction::kMean, x);
    const Value centered = map(graph, name + ".centered", Function::kSubtract, x, mean);
    const Value squares = map(graph, name + ".squares", Function::kMultiply, centered, centered);
    const Value variance = reduce_rows(graph, name + ".variance", Reduction::kMean, squares);
    const Value padded = map(graph, name + ".padded", Function::kAdd, variance, {}, eps);
    const Value scale = map(graph, name + ".scale", Function::kRsqrt, padded);
    const Value normed = map(graph, name + ".normed", Function::kMultiply, centered, scale);
    return map(graph, name, Function::kAdd, map(graph, name + ".gained", Function::kMultiply, normed, gain),
               bias);
  }
  const Value y = graph.result(name, x.rows, x.cols);
  graph.add<LayerNorm>(name, [=](Tasks<LayerNorm>& tasks) {
    each_row_block(tasks, x.rows, x.cols, [&](Span rows) {
      tasks.add({eps, 1 / static_cast<float>(x.cols)}, x.row_range(rows), gain.all(), bias.all(),
                y.row_range(rows));
    });
  });
  return y;
}
#endif

}  // namespace vdcores
