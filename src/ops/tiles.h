// How the general operators cut a matrix. They all cut it alike, so that in a chain of them a tile
// stays in one core's shared memory.
#pragma once

#include "graph/graph.h"
#include "ops/linear/linear.h"

namespace vdcores {

/// A task holds about this many elements of each input.
constexpr int kTileElements = 2048;
/// The longest row that a task holds whole.
constexpr int kLongestHeldRow = 4096;

/// Calls `add(rows)` for blocks of whole rows of `cols` elements, with an equal share for each core.
template <class Add>
void each_row_block(TaskList& tasks, int rows, int cols, Add add) {
  const int shares = lesser(rows, tasks.cores()), height = greater(1, kTileElements / round_up(cols, 4));
  for (int share = 0; share < shares; ++share) {
    tasks.begin_share(share);
    const Span mine = Span{0, rows}.part(share, shares);
    for (int row = mine.begin; row < mine.end(); row += height) add(Span{row, height}.clipped(mine.end()));
  }
}

/// Calls `add(rows, cols)` for the tiles of a value. Few rows are cut by columns, as `linear` cuts its
/// result.
template <class Add>
void each_tile(TaskList& tasks, Value value, Add add) {
  const auto across = [&](Span rows, Span cols, int width) {
    for (int col = cols.begin; col < cols.end(); col += width)
      add(rows, Span{col, width}.clipped(cols.end()));
  };
  if (value.rows > kNarrowRows) {
    each_row_block(tasks, value.rows, value.cols,
                   [&](Span rows) { across(rows, {0, value.cols}, kLongestHeldRow); });
    return;
  }
  const int units = ceil_div(value.cols, kWeightGroup), shares = lesser(units, tasks.cores());
  for (int share = 0; share < shares; ++share) {
    tasks.begin_share(share);
    across({0, value.rows}, Span{0, units}.part(share, shares).scaled(kWeightGroup).clipped(value.cols),
           kTileElements / value.rows / kWeightGroup * kWeightGroup);
  }
}

/// Calls `f(threads, row)` for each row: with the whole core for a lone row, and else with a team.
template <class Core, class F>
VD_DEVICE void each_row(Core& core, int rows, F f) {
  if (rows == 1) {
    f(core, 0);
  } else {
    core.each_team(rows, f);
  }
}

/// Writes `value_at(col)` to a row of `y`. `threads` is a core or a team.
template <class Threads, class ValueAt>
VD_DEVICE void put_row(Threads& threads, const Sink& y, int row, ValueAt value_at) {
  y.write([&](const Writer& writer) {
    threads.each((y.cols() + 1) / 2, [&](int pair) {
      const int col = 2 * pair;
      if (col + 1 < y.cols()) {
        writer.put_pair(row, col, {value_at(col), value_at(col + 1)});
      } else {
        writer.put_one(row, col, value_at(col));
      }
    });
  });
}

}  // namespace vdcores
