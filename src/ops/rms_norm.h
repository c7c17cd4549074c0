#pragma once

#include "ops/operator.h"

namespace vdcores {

struct RmsNorm {
  static constexpr auto kName = "rms_norm";
  struct Args {
    float eps;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Stream<bf16, Core> x, Held<bf16> gain, Sink y) {
    while (x.has_next()) {
      const Tile<bf16> row = x.next();
      float squares = 0;
      core.each(row.cols / Octet::kSize,
                [&](int octet) { squares += sum_of_squares(row.octet(0, octet * Octet::kSize)); });
      const float scale = inverse_sqrt(quotient(core.sum(squares), static_cast<float>(row.cols)) + args.eps);
      y.fill_by_octets(core, row.region(), [&](int /*row*/, int col) {
        return zip(row.octet(0, col), gain.octet(0, col),
                   [&](Pair value, Pair factor) { return value * scale * factor; });
      });
    }
  }
};

#if VD_HOST
/// The norms of values with equal rows, side by side. In `inputs` each is followed by its gain.
inline Value joined_norms(Graph& graph, const std::string& name, std::span<const Value> inputs, float eps) {
  int all_cols = 0;
  for (size_t index = 0; index < inputs.size(); index += 2) {
    const Value x = inputs[index], gain = inputs[index + 1];
    require(gain.rows == 1 && gain.cols == x.cols && x.cols % Octet::kSize == 0,
            "{}: the gain is {} x {}, but '{}' has {} columns, which must be a multiple of 8", name,
            gain.rows, gain.cols, graph.name_of(x), x.cols);
    all_cols += x.cols;
  }
  const Value y = graph.result(name, inputs.front().rows, all_cols);
  graph.add<RmsNorm>(name, [=, in = std::vector(inputs.begin(), inputs.end())](Tasks<RmsNorm>& tasks) {
    const int parts = static_cast<int>(in.size()) / 2,
              blocks = lesser(y.rows, greater(1, tasks.cores() / parts));
    Span cols;
    for (size_t index = 0; index < in.size(); index += 2) {
      cols = {cols.end(), in[index].cols};
      for (int block = 0; block < blocks; ++block) {
        const Span rows = Span{0, y.rows}.part(block, blocks);
        tasks.add({eps}, in[index].row_range(rows).in_chunks(1, cols.size), in[index + 1].all(),
                  y.at(rows, cols));
      }
    }
  });
  return y;
}

inline Value rms_norm(Graph& graph, const std::string& name, Value x, Value gain, float eps) {
  const Value inputs[] = {x, gain};
  return joined_norms(graph, name, inputs, eps);
}

/// Of each head, which is as wide as the gain.
inline Value head_norm(Graph& graph, const std::string& name, Value x, Value gain, float eps) {
  require(
      gain.rows == 1 && gain.cols % Octet::kSize == 0 && x.cols % gain.cols == 0,
      "{}: the gain is {} x {}, and must be one row of a multiple of 8 that divides the {} columns of '{}'",
      name, gain.rows, gain.cols, x.cols, graph.name_of(x));
  const Value y = graph.result(name, x.rows, x.cols);
  graph.add<RmsNorm>(name, [=](Tasks<RmsNorm>& tasks) {
    const int heads = x.cols / gain.cols, blocks = lesser(x.rows, ceil_div(tasks.cores(), heads));
    for (int block = 0; block < blocks; ++block)
      for (int head = 0; head < heads; ++head) {
        const Span rows = Span{0, x.rows}.part(block, blocks), cols = Span{head, 1}.scaled(gain.cols);
        tasks.add({eps}, x.at(rows, cols).in_chunks(1, cols.size), gain.all(), y.at(rows, cols));
      }
  });
  return y;
}
#endif

}  // namespace vdcores
