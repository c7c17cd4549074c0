// Handlers that only move elements. Loads begin at whole units and stores at even columns, so each is given a
// little more than it needs, and told where to start.
#pragma once

#include "isa/ports.h"

namespace vdcores {

/// Columns of one range, followed by columns of another.
struct Splice {
  static constexpr auto kName = "splice";
  struct Args {
    int first_skip;
    int first_cols;
    int second_skip;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Held<float> first, Held<float> second, Sink y) {
    const auto at = [&](int row, int col) {
      return col < args.first_cols ? first(row, args.first_skip + col) : second(row, args.second_skip);
    };
    y.fill(core,
           [&](int row, int col) { return Pair{at(row, col), at(row, lesser(col + 1, y.cols() - 1))}; });
  }
};

/// Reads two ranges row after row, as one list, and writes that in rows of another length.
struct Reflow {
  static constexpr auto kName = "reflow";
  struct Args {
    int skip;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Held<float> first, Held<float> second, Sink y) {
    const int in_first = first.rows * first.cols;
    const auto at = [&](int row, int col) {
      const int index = args.skip + row * y.cols() + col;
      return index < in_first ? first(index / first.cols, index % first.cols) : second(0, index - in_first);
    };
    y.fill(core,
           [&](int row, int col) { return Pair{at(row, col), at(row, lesser(col + 1, y.cols() - 1))}; });
  }
};

struct TransposeTile {
  static constexpr auto kName = "transpose";
  struct Args {};

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& /*args*/, Held<float> x, Sink y) {
    y.fill(core, [&](int row, int col) { return Pair{x(col, row), x(lesser(col + 1, x.rows - 1), row)}; });
  }
};

}  // namespace vdcores
