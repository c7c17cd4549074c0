// Reductions of each row or each column. Long ones take several rounds, always in the same order.
#pragma once

#include "ops/tiles.h"
#include "vdcores/functions.h"

namespace vdcores {

/// Every reduction is a sum or a maximum, between two factors.
struct Reducer {
  bool is_sum;
  float before, after;

  static Reducer of(Reduction reduction, int count, bool is_last_round) {
    if (reduction == Reduction::kMax) return {false, 1, 1};
    if (reduction == Reduction::kMin) return {false, -1, -1};
    return {true, 1, reduction == Reduction::kMean && is_last_round ? 1 / static_cast<float>(count) : 1};
  }

  VD_DEVICE float nothing() const { return is_sum ? 0 : -INFINITY; }
  VD_DEVICE float add(float total, float x) const { return is_sum ? total + x : fmaxf(total, x * before); }
};

/// Stores begin at even columns, so a partial result is followed by one that changes nothing.
struct ReduceRows {
  static constexpr auto kName = "reduce_rows";
  using Args = Reducer;

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Held<float> x, Sink y) {
    each_row(core, x.rows, [&](auto& threads, int row) {
      float mine = args.nothing();
      const int octets = x.cols / Octet::kSize, rest = octets * Octet::kSize;
      threads.each(octets, [&](int octet) {
        for (const Pair pair : x.octet(row, octet * Octet::kSize).pairs)
          mine = args.add(args.add(mine, pair.first), pair.second);
      });
      threads.each(x.cols - rest, [&](int col) { mine = args.add(mine, x(row, rest + col)); });
      const float total = args.is_sum ? threads.sum(mine) : threads.max(mine);
      put_row(threads, y, row, [&](int col) { return (col == 0 ? total : args.nothing()) * args.after; });
    });
  }
};

struct ReduceColumns {
  static constexpr auto kName = "reduce_columns";
  using Args = Reducer;

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Held<float> x, Sink y) {
    put_row(core, y, 0, [&](int col) {
      float total = args.nothing();
      for (int row = 0; row < x.rows; ++row) total = args.add(total, x(row, col));
      return total * args.after;
    });
  }
};

#if VD_HOST
/// A first round for a few long rows, on the cores that wrote them. One core would poll for them for longer.
inline Value reduce_strips(Graph& graph, const std::string& name, Reduction reduction, Value x) {
  const std::vector<Strip> strips = strips_of(x, graph.schedule().of(name).cores_on(graph.machine()));
  const Value y = graph.result(name + ".strips", x.rows, 2 * static_cast<int>(strips.size()));
  graph.add<ReduceRows>(name, [=](Tasks<ReduceRows>& tasks) {
    for (int index = 0; const auto& [share, cols] : strips) {
      tasks.begin_share(share);
      tasks.add(Reducer::of(reduction, x.cols, false), x.col_range(cols), y.col_range({2 * index++, 2}));
    }
  });
  return y;
}

/// One column, with a result for each row of x.
inline Value reduce_rows(Graph& graph, const std::string& name, Reduction reduction, Value x) {
  constexpr int kLongestPolledRow = 1024;
  const int count = x.cols;
  if (x.rows <= kNarrowRows && x.cols > kLongestPolledRow && !graph.schedule().deterministic)
    x = reduce_strips(graph, name, reduction, x);
  for (;;) {
    const int pieces = ceil_div(x.cols, kLongestHeldRow), width = pieces > 1 ? 2 : 1;
    const Value y = graph.result(pieces > 1 ? name + ".parts" : name, x.rows, pieces * width);
    graph.add<ReduceRows>(name, [=](Tasks<ReduceRows>& tasks) {
      const Reducer reducer = Reducer::of(reduction, count, pieces == 1);
      each_row_block(tasks, x.rows, x.cols, [&](Span rows) {
        for (int piece = 0; piece < pieces; ++piece) {
          if (x.rows < tasks.cores() && pieces > 1)
            tasks.begin_share((rows.begin * pieces + piece) % tasks.cores());
          tasks.add(reducer, x.at(rows, Span{piece, 1}.scaled(kLongestHeldRow).clipped(x.cols)),
                    y.at(rows, Span{piece, 1}.scaled(width)));
        }
      });
    });
    if (pieces == 1) return y;
    x = y;
  }
}

/// One row, with a result for each column of x.
inline Value reduce_columns(Graph& graph, const std::string& name, Reduction reduction, Value x) {
  constexpr int kHeight = 32, kWidth = kLongestHeldRow / kHeight;
  for (const int count = x.rows;;) {
    const int pieces = ceil_div(x.rows, kHeight);
    const Value y = graph.result(pieces > 1 ? name + ".parts" : name, pieces, x.cols);
    graph.add<ReduceColumns>(name, [=](Tasks<ReduceColumns>& tasks) {
      for (int piece = 0; piece < pieces; ++piece)
        for (int col = 0; col < x.cols; col += kWidth) {
          const Span rows = Span{piece, 1}.scaled(kHeight).clipped(x.rows),
                     cols = Span{col, kWidth}.clipped(x.cols);
          tasks.add(Reducer::of(reduction, count, pieces == 1), x.at(rows, cols), y.at({piece, 1}, cols));
        }
    });
    if (pieces == 1) return y;
    x = y;
  }
}
#endif

}  // namespace vdcores
