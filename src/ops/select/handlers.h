// Handlers that choose among elements.
#pragma once

#include "ops/tiles.h"

namespace vdcores {

/// An input with one row or one column stands for all of them, and a number for an empty one.
struct ChooseWhere {
  static constexpr auto kName = "where";
  struct Args {
    float if_true, if_false;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Held<float> condition, Held<float> if_true,
                      Held<float> if_false, Sink y) {
    const auto at = [&](int row, int col) {
      const auto of = [&](const Held<float>& x, float number) {
        return x ? x(lesser(row, x.rows - 1), lesser(col, x.cols - 1)) : number;
      };
      return of(condition, 0) != 0 ? of(if_true, args.if_true) : of(if_false, args.if_false);
    };
    y.fill(core, [&](int row, int col) { return Pair{at(row, col), at(row, col + 1)}; });
  }
};

/// The largest elements of each row, in falling order, and their columns. Of equal ones the first comes
/// first, and NaN counts as minus infinity. With `columns`, x holds the results of an earlier round.
struct TakeLargest {
  static constexpr auto kName = "top_k";
  struct Args {
    int first_col;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Held<float> x, Held<int32_t> columns, Sink values,
                      IndexSink chosen) {
    each_row(core, x.rows, [&](auto& threads, int row) {
      float last = INFINITY;
      for (int rank = 0, last_col = -1; rank < values.cols(); ++rank) {
        const auto each_left = [&](auto visit) {
          threads.each(x.cols, [&](int col) {
            const float value = fmaxf(x(row, col), -INFINITY);
            if (value < last || (value == last && col > last_col)) visit(value, col);
          });
        };
        float top = -INFINITY, negated_col = -INFINITY;
        each_left([&](float value, int /*col*/) { top = fmaxf(top, value); });
        top = threads.max(top);
        each_left([&](float value, int col) {
          if (value == top) negated_col = fmaxf(negated_col, -static_cast<float>(col));
        });
        last_col = static_cast<int>(-threads.max(negated_col));
        if (threads.leads()) {
          chosen.put(row, rank, columns ? columns(row, last_col) : args.first_col + last_col);
          if (rank % 2 == 1) {
            values.put_pair(row, rank - 1, {last, top});
          } else if (rank + 1 == values.cols()) {
            values.write([&](const Writer& to) { to.put_one(row, rank, top); });
          }
        }
        last = top;
      }
    });
  }
};

/// Lays indices end to end where loads look them up.
struct PublishIndices {
  static constexpr auto kName = "publish_indices";
  struct Args {};

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& /*args*/, Held<int32_t> indices, IndexSink to) {
    core.each(indices.rows, indices.cols,
              [&](int row, int col) { to.put(0, row * indices.cols + col, indices(row, col)); });
  }
};

}  // namespace vdcores
