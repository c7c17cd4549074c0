// How the general operators cut a matrix. They all cut it alike, so that in a chain of them a tile
// stays in one core's shared memory.
#pragma once

#include "ops/linear/linear.h"

namespace vdcores {

/// A task holds about this many elements of each input.
constexpr int kTileElements = 2048;
/// The longest row that a task holds whole.
constexpr int kLongestHeldRow = 4096;

#if VD_HOST
/// Calls `add(rows)` for blocks of whole rows of `cols` elements, with an equal share for each core.
template <class Add>
void each_row_block(TaskList& tasks, int rows, int cols, Add add) {
  // A lone row is summed in another order than one of several; see `each_row`.
  const int shares = lesser(rows, tasks.cores()),
            height = tasks.schedule().deterministic ? 1 : greater(1, kTileElements / round_up(cols, 4));
  for (int share = 0; share < shares; ++share) {
    tasks.begin_share(share);
    const Span mine = Span{0, rows}.part(share, shares);
    for (int row = mine.begin; row < mine.end(); row += height) add(Span{row, height}.clipped(mine.end()));
  }
}

/// Some columns of a value of few rows.
struct Strip {
  int share;
  Span cols;
};

/// Cuts a value of few rows by columns, as `linear` cuts its result.
inline std::vector<Strip> strips_of(Value value, int cores) {
  const int width = kTileElements / value.rows / kWeightGroup * kWeightGroup;
  std::vector<Strip> strips;
  for (int share = 0; const Span units : narrow_shares(value.cols, cores)) {
    const Span cols = units.scaled(kWeightGroup).clipped(value.cols);
    for (int col = cols.begin; col < cols.end(); col += width)
      strips.push_back({share, Span{col, width}.clipped(cols.end())});
    ++share;
  }
  return strips;
}

/// Calls `add(rows, cols)` for the tiles of a value.
template <class Add>
void each_tile(TaskList& tasks, Value value, Add add) {
  if (value.rows > kNarrowRows)
    return each_row_block(tasks, value.rows, value.cols, [&](Span rows) {
      for (int col = 0; col < value.cols; col += kLongestHeldRow)
        add(rows, Span{col, kLongestHeldRow}.clipped(value.cols));
    });
  for (const auto& [share, cols] : strips_of(value, tasks.cores())) {
    tasks.begin_share(share);
    add(Span{0, value.rows}, cols);
  }
}
#endif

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
