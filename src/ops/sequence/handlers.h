// Handlers, other than attention's, that know where a row lies in its sequence.
#pragma once

#include "isa/ports.h"

namespace vdcores {

struct RowInSequence {
  int32_t position;
  int32_t is_first;  // of its sequence in this step, or padding
  int32_t kept_in;   // the row of state that takes it, if the next step may begin after it; else -1
};

/// Turns element i of each head with element i + n, for the n frequencies. The rest of a head stays.
struct RotateHeads {
  static constexpr auto kName = "rope";
  struct Args {
    int head_dim;
    float scale;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Records<RowInSequence> rows, Held<float> x,
                      Held<float> frequencies, Sink y) {
    const int half = frequencies.cols;
    const auto at = [&](int row, int col) {
      const int index = col % args.head_dim;
      if (index >= 2 * half) return x(row, col);
      const bool is_low = index < half;
      const Rotation by =
          rotation(static_cast<float>(rows[row].position) * frequencies(0, is_low ? index : index - half));
      const float partner = is_low ? -x(row, col + half) : x(row, col - half);
      return (x(row, col) * by.cos + partner * by.sin) * args.scale;
    };
    y.fill(core, [&](int row, int col) { return Pair{at(row, col), at(row, col + 1)}; });
  }
};

/// Multiplies the queries in attention's input by 1 + rate * ln(1 + floor(position / every)).
struct GrowQueries {
  static constexpr auto kName = "grow_queries";
  struct Args {
    float rate;
    int every;
    int slice_cols, query_cols;  // of a KV head, whose queries come first
    int first_col = 0;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Records<RowInSequence> rows, Held<float> x, Sink y) {
    y.fill(core, [&](int row, int col) {
      const int steps =
          (args.first_col + col) % args.slice_cols < args.query_cols ? rows[row].position / args.every : 0;
      return x.pair(row, col) * (1 + args.rate * logarithm(static_cast<float>(1 + steps)));
    });
  }
};

/// Moves each row down by one within its sequence. `kept` has, for each row, the one before its sequence.
/// One task takes all rows, so a block has been read before it is written.
struct ShiftRows {
  static constexpr auto kName = "shift_rows";
  struct Args {};

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& /*args*/, Records<RowInSequence> rows, Stream<float, Core> kept,
                      Stream<float, Core> x, Sink y, Sink blocks) {
    const auto each_pair = [&](Stream<float, Core>& from, auto visit) {
      while (from.has_next()) {
        const Tile<float> tile = from.next();
        core.each(tile.rows, tile.cols / 2, [&](int row, int pair) {
          visit(tile.first_row + row, 2 * pair, tile.pair(row, 2 * pair));
        });
      }
    };
    each_pair(kept, [&](int row, int col, Pair values) {
      if (rows[row].is_first != 0) y.put_pair(row, col, values);
    });
    each_pair(x, [&](int row, int col, Pair values) {
      if (row + 1 < rows.size && rows[row + 1].is_first == 0) y.put_pair(row + 1, col, values);
      if (rows[row].kept_in >= 0) blocks.put_pair(rows[row].kept_in, col, values);
    });
  }
};

}  // namespace vdcores
