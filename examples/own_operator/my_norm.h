// RMS norm, as an operator of one's own. It has no load, store, barrier or address.
#pragma once

#include "ops/plugin.h"
#include "ops/tiles.h"

namespace vd = vdcores;

struct MyNorm {
  static constexpr auto kName = "my_norm";
  struct Args {
    float eps;
  };

  // One task, on a CPU thread or on the compute warps of an SM.
  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, vd::Held<float> x, vd::Held<vd::bf16> gain, vd::Sink y) {
    vd::each_row(core, x.rows, [&](auto& threads, int row) {
      float squares = 0;
      threads.each(x.cols, [&](int col) { squares += x(row, col) * x(row, col); });
      const float scale = vd::inverse_sqrt(vd::quotient(threads.sum(squares), x.cols) + args.eps);
      vd::put_row(threads, y, row, [&](int col) { return x(row, col) * scale * gain(0, col); });
    });
  }

#if VD_HOST
  // Checks the shapes, and says what each task reads and writes.
  static vd::Value build(vd::Graph& graph, const std::string& name, const vd::Call& call) {
    call.expect(name, 2, 1);
    const vd::Value x = call.inputs[0], gain = call.inputs[1], y = graph.result(name, x.rows, x.cols);
    vd::require(gain.rows == 1 && gain.cols == x.cols, "{}: '{}' should be 1 x {}", name, graph.name_of(gain),
                x.cols);
    graph.add<MyNorm>(name, [=, eps = call.parameters[0]](vd::Tasks<MyNorm>& tasks) {
      vd::each_row_block(tasks, x.rows, x.cols, [&](vd::Span rows) {
        tasks.add({eps}, x.row_range(rows), gain.all(), y.row_range(rows));
      });
    });
    return y;
  }

  // The built-in models fold their norms into `linear`. This takes them out and uses ours.
  static vd::Value replace_linear(vd::Graph& graph, const std::string& name, vd::Value x, vd::Value weight,
                                  const vd::LinearOptions& options) {
    vd::LinearOptions rest = options;
    if (const vd::Norm norm = std::exchange(rest.norm, {}); norm.gain)
      x = build(graph, name + ".norm", {std::array{x, norm.gain}, std::array{norm.eps}});
    return vd::linear(graph, name, x, weight, rest);
  }
#endif
};
