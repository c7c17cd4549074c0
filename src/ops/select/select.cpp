#include "ops/select/select.h"

#include "ops/copy.h"
#include "ops/select/handlers.h"

namespace vdcores {

Value where(Graph& graph, const std::string& name, Value condition, ValueOrNumber if_true,
            ValueOrNumber if_false) {
  const Value a = if_true.value, b = if_false.value;
  const Value y = graph.result(name, greater(condition.rows, greater(a.rows, b.rows)),
                               greater(condition.cols, greater(a.cols, b.cols)));
  for (const Value x : {condition, a, b})
    if (x && ((x.rows != 1 && x.rows != y.rows) || (x.cols != 1 && x.cols != y.cols)))
      refuse("{}: '{}' is {} x {}, which does not broadcast to {} x {}", name, graph.name_of(x), x.rows,
             x.cols, y.rows, y.cols);
  graph.add<ChooseWhere>(name, [=](Tasks<ChooseWhere>& tasks) {
    each_tile(tasks, y, [&](Span rows, Span cols) {
      const auto part_of = [&](Value x) {
        return x.at(x.rows == 1 ? Span{0, 1} : rows, x.cols == 1 ? Span{0, 1} : cols);
      };
      tasks.add({if_true.number, if_false.number}, part_of(condition), part_of(a), part_of(b),
                y.at(rows, cols));
    });
  });
  return y;
}

Largest top_k(Graph& graph, const std::string& name, Value x, int k) {
  constexpr int kMostK = 256, kUnitCols = kUnitBytes / sizeof(float);
  require(k > 0 && k <= lesser(kMostK, x.cols), "{}: k must be from 1 to {} for '{}', not {}", name,
          lesser(kMostK, x.cols), graph.name_of(x), k);
  // A row that is too long to hold gives its pieces' largest to another round.
  for (Largest from{x};;) {
    const int cols = from.values.cols, pieces = ceil_div(cols, kLongestHeldRow);
    const int kept = pieces > 1 ? round_up(k, 2) : k;
    const std::string stem = pieces > 1 ? name + ".parts" : name;
    const Largest to{graph.result(stem, x.rows, pieces * kept),
                     graph.result(stem + ".columns", x.rows, pieces * kept)};
    graph.add<TakeLargest>(name, [=](Tasks<TakeLargest>& tasks) {
      each_row_block(tasks, x.rows, cols, [&](Span rows) {
        for (int piece = 0; piece < pieces; ++piece) {
          if (x.rows < tasks.cores() && pieces > 1)
            tasks.begin_share((rows.begin * pieces + piece) % tasks.cores());
          const Span
              mine = Span{0, ceil_div(cols, kUnitCols)}.part(piece, pieces).scaled(kUnitCols).clipped(cols),
              out = Span{piece, 1}.scaled(kept);
          tasks.add({mine.begin}, from.values.at(rows, mine), from.columns.at(rows, mine),
                    to.values.at(rows, out), to.columns.at(rows, out));
        }
      });
    });
    if (pieces == 1) return to;
    from = to;
  }
}

Value gather_computed(Graph& graph, const std::string& name, Value table, DType dtype, Value indices,
                      const IndexPlace& place) {
  // A load waits on one counter, for the indices and the table together. Other readers of the table, which
  // may be computing those indices, must not share it.
  if (!graph.is_external(table)) table = copy(graph, name + ".table", table, dtype, table.rows);
  const Value published = graph.updated(place.carried);
  graph.add<PublishIndices>(name + ".indices", [=](Tasks<PublishIndices>& tasks) {
    const int height = greater(1, kTileElements / round_up(indices.cols, 4));
    for (int row = 0; row < indices.rows; row += height)
      for (int col = 0; col < indices.cols; col += kTileElements) {
        const Region part{Span{row, height}.clipped(indices.rows),
                          Span{col, kTileElements}.clipped(indices.cols)};
        tasks.add(
            {}, indices.at(part.rows, part.cols),
            published.col_range({place.first + row * indices.cols + col, static_cast<int>(part.area())}));
      }
  });
  const int count = indices.rows * indices.cols;
  return copy(graph, name, table, dtype, count, place.first_word, published.col_range({place.first, count}));
}

}  // namespace vdcores
