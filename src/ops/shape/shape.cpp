#include "ops/shape/shape.h"

#include <vector>

#include "ops/gather_rows.h"
#include "ops/shape/handlers.h"
#include "ops/tiles.h"

namespace vdcores {
namespace {

constexpr int kUnitCols = kUnitBytes / sizeof(float);

/// The whole units of x that hold these columns.
Span in_units(Value x, Span cols) {
  const int begin = cols.begin / kUnitCols * kUnitCols;
  return Span{begin, round_up(cols.end(), kUnitCols) - begin}.clipped(x.cols);
}

/// Columns of a value, from one of its rows on.
struct Stretch {
  Value from;
  int first_row;
  Span cols;
};

/// Fills `rows` of y with stretches that lie side by side. A pair of columns belongs to the stretch that has
/// its first, so a task may need one column of the next.
void add_band(Tasks<Splice>& tasks, Value y, Span rows, std::span<const Stretch> stretches) {
  const int widest = greater(2 * kUnitCols, kTileElements / lesser(rows.size, kNarrowRows));
  for (int begin = 0; const Stretch& stretch : stretches) {
    const int end = begin + stretch.cols.size, width = lesser(widest, round_up(stretch.cols.size, 2)) / 2 * 2;
    const int height = greater(1, kTileElements / round_up(width, kUnitCols));
    for (int col = round_up(begin, 2); col < end; col += width) {
      const Span to = Span{col, width}.clipped(lesser(round_up(end, 2), y.cols));
      const Span mine{stretch.cols.begin + col - begin, lesser(to.end(), end) - col};
      const Stretch next = to.end() > end ? (&stretch)[1] : Stretch{};
      const Span first = in_units(stretch.from, mine), second = in_units(next.from, {next.cols.begin, 1});
      for (int row = 0; row < rows.size; row += height) {
        const int count = lesser(height, rows.size - row);
        tasks.add({mine.begin - first.begin, mine.size, next.cols.begin - second.begin},
                  stretch.from.at({stretch.first_row + row, count}, first),
                  next.from.at({next.first_row + row, count}, second), y.at({rows.begin + row, count}, to));
      }
    }
    begin = end;
  }
}

Value side_by_side(Graph& graph, const std::string& name, int rows, const std::vector<Stretch>& stretches) {
  int cols = 0;
  for (const Stretch& stretch : stretches) cols += stretch.cols.size;
  const Value y = graph.result(name, rows, cols);
  graph.add<Splice>(name, [=](Tasks<Splice>& tasks) { add_band(tasks, y, {0, rows}, stretches); });
  return y;
}

/// Returns the sum of the sides that need not agree.
int check_parts(const Graph& graph, const std::string& name, std::span<const Value> parts, int Value::* same,
                int Value::* added) {
  int64_t total = 0;
  for (const Value& part : parts) {
    require(part.*same == parts[0].*same,
            "{}: '{}' is {} x {} and '{}' is {} x {}, which do not fit together", name,
            graph.name_of(parts[0]), parts[0].rows, parts[0].cols, graph.name_of(part), part.rows, part.cols);
    total += part.*added;
  }
  require(total <= INT32_MAX, "{}: the result would have a side of {}", name, total);
  return static_cast<int>(total);
}

}  // namespace

Value slice(Graph& graph, const std::string& name, Value x, Region region) {
  const auto [rows, cols] = region;
  require(rows.size > 0 && cols.size > 0 && Span{0, x.rows}.contains(rows) && Span{0, x.cols}.contains(cols),
          "{}: [{}:{}, {}:{}] is empty, or not within '{}', which is {} x {}", name, rows.begin, rows.end(),
          cols.begin, cols.end(), graph.name_of(x), x.rows, x.cols);
  return side_by_side(graph, name, rows.size, {{x, rows.begin, cols}});
}

Value slice_runs(Graph& graph, const std::string& name, Value x, Span cols, int runs) {
  std::vector<Stretch> stretches(runs);
  for (int run = 0; run < runs; ++run) stretches[run] = {x, 0, {x.cols / runs * run + cols.begin, cols.size}};
  return side_by_side(graph, name, x.rows, stretches);
}

Value concat_rows(Graph& graph, const std::string& name, std::span<const Value> parts) {
  const Value y =
      graph.result(name, check_parts(graph, name, parts, &Value::cols, &Value::rows), parts[0].cols);
  graph.add<Splice>(name, [y, all = std::vector(parts.begin(), parts.end())](Tasks<Splice>& tasks) {
    for (int row = 0; const Value& part : all) {
      const Stretch whole{part, 0, {0, part.cols}};
      add_band(tasks, y, {std::exchange(row, row + part.rows), part.rows}, {&whole, 1});
    }
  });
  return y;
}

Value concat_cols(Graph& graph, const std::string& name, std::span<const Value> parts, int runs) {
  check_parts(graph, name, parts, &Value::rows, &Value::cols);
  std::vector<Stretch> stretches;
  for (int run = 0; run < runs; ++run)
    for (const Value& part : parts) {
      require(part.cols % runs == 0, "{}: '{}' has {} columns, which do not divide into {} runs", name,
              graph.name_of(part), part.cols, runs);
      stretches.push_back({part, 0, Span{run, 1}.scaled(part.cols / runs)});
    }
  return side_by_side(graph, name, parts[0].rows, stretches);
}

Value reshape(Graph& graph, const std::string& name, Value x, int cols) {
  const int64_t elements = int64_t{x.rows} * x.cols;
  require(cols > 0 && elements % cols == 0 && elements / cols <= INT32_MAX,
          "{}: '{}' is {} x {}, which cannot be put in rows of {}", name, graph.name_of(x), x.rows, x.cols,
          cols);
  const Value y = graph.result(name, static_cast<int>(elements / cols), cols);
  graph.add<Reflow>(name, [=](Tasks<Reflow>& tasks) {
    // A tile is whole rows or a part of one, so its elements follow one another in x too.
    constexpr int kElements = kTileElements / 2;
    const int height = greater(1, kElements / cols);
    for (int row = 0; row < y.rows; row += height)
      for (int col = 0; col < cols; col += kElements) {
        const Region to{Span{row, height}.clipped(y.rows), Span{col, kElements}.clipped(cols)};
        const int64_t first = int64_t{row} * cols + col, last = first + to.area() - 1;
        const auto top = static_cast<int>(first / x.cols), bottom = static_cast<int>(last / x.cols);
        const auto left = static_cast<int>(first % x.cols), right = static_cast<int>(last % x.cols) + 1;
        if (x.cols <= kElements) {
          tasks.add({left}, x.row_range({top, bottom - top + 1}), {}, y.at(to.rows, to.cols));
          continue;
        }
        const Span held = in_units(x, {left, (top == bottom ? right : x.cols) - left});
        tasks.add({left - held.begin}, x.at({top, 1}, held),
                  top == bottom ? Range{} : x.at({bottom, 1}, in_units(x, {0, right})),
                  y.at(to.rows, to.cols));
      }
  });
  return y;
}

Value transpose(Graph& graph, const std::string& name, Value x) {
  const Value y = graph.result(name, x.cols, x.rows);
  graph.add<TransposeTile>(name, [=](Tasks<TransposeTile>& tasks) {
    constexpr int kHeight = 32, kWidth = kTileElements / kHeight;
    for (int row = 0; row < x.rows; row += kHeight)
      for (int col = 0; col < x.cols; col += kWidth) {
        const Span rows = Span{row, kHeight}.clipped(x.rows), cols = Span{col, kWidth}.clipped(x.cols);
        tasks.add({}, x.at(rows, cols), y.at(cols, rows));
      }
  });
  return y;
}

Value unpack(Graph& graph, const std::string& name, Value weight) {
  const Value y = graph.result(name, weight.rows, weight.cols);
  graph.add<GatherRows>(name, [=](Tasks<GatherRows>& tasks) {
    const int groups = ceil_div(y.rows, kWeightGroup), shares = lesser(groups, tasks.cores());
    const int chunk_cols = lesser(y.cols, kTileElements / kWeightGroup);
    for (int share = 0; share < shares; ++share) {
      const Span rows = Span{0, groups}.part(share, shares).scaled(kWeightGroup).clipped(y.rows);
      tasks.add({}, weight.row_range(rows).in_groups(kWeightGroup).in_chunks(kWeightGroup, chunk_cols),
                y.row_range(rows));
    }
  });
  return y;
}

Value overwrite(Graph& graph, const std::string& name, Value state, Value copy, Value value) {
  require(value.rows == state.rows && value.cols == state.cols, "{}: '{}' is {} x {}, but '{}' is {} x {}",
          name, graph.name_of(value), value.rows, value.cols, graph.name_of(copy), state.rows, state.cols);
  const Value after = graph.updated(state);
  graph.add<Splice>(name, [=](Tasks<Splice>& tasks) {
    each_tile(tasks, after, [&](Span rows, Span cols) {
      tasks.add({0, cols.size}, value.at(rows, cols), copy.at(rows, cols), after.at(rows, cols));
    });
  });
  return after;
}

}  // namespace vdcores
