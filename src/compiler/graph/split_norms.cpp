// y = linear(x, a)                y = linear(x, a, next_gain=g)
// linear(y, b, gain=g)     ->     linear(y.gained, b, squares=y.squares)
//
// A wide product cannot norm its input as it goes, so the norm would be an operator of its own. Instead, the
// operator that finishes y applies the gain and sums the squares, and the next product scales by them.

#include <set>

#include "compiler/graph/passes.h"

namespace vdcores::passes {

using ir::Id;
using ir::Linear;

void split_norms(Rewriter& graph, Id id) {
  const auto* writer = graph[id].as<Linear>();
  if (writer == nullptr || !writer->wide || writer->wide->square_cols() == 0) return;
  const int square_cols = writer->wide->square_cols();

  Id gain = ir::kAbsent;
  std::vector<Id> products;
  std::set<int> row_groups;  // in which they read the gained rows
  int other_forms = 0;
  for (const Id reader : graph.readers(id)) {
    const auto* linear = reader == ir::kAbsent ? nullptr : graph[reader].as<Linear>();
    const Id wanted = linear != nullptr && linear->wide ? graph[reader].inputs[Linear::kGain] : ir::kAbsent;
    if (wanted != ir::kAbsent && graph[wanted].is_constant() && (gain == ir::kAbsent || gain == wanted) &&
        graph[reader].inputs[Linear::kX] == id && (products.empty() || products.back() != reader)) {
      gain = wanted;
      products.push_back(reader);
      row_groups.insert(linear->wide->block_rows);
    } else {
      other_forms += reader != ir::kAbsent && graph[reader].is<ir::Call>() ? kMaxStores : 1;
    }
  }
  // The squares take one of a task's stores, and so does each form of the gained rows.
  if (products.empty() || other_forms + 1 + std::ssize(row_groups) > kMaxStores) return;

  ir::Node first = graph[id];
  first.inputs[Linear::kNextGain] = gain;
  const Id gained = graph.add({first.name + ".gained", ir::Result{1}, {id}, first.layout});
  const Id squares = graph.add(
      {first.name + ".squares", ir::Result{2}, {id}, {DType::kF32, first.layout.rows, square_cols}});
  graph.replace(id, std::move(first));
  for (const Id product : products) {
    ir::Node second = graph[product];
    second.inputs[Linear::kX] = gained;
    second.inputs[Linear::kGain] = ir::kAbsent;
    second.inputs[Linear::kSquares] = squares;
    graph.replace(product, std::move(second));
  }
}

}  // namespace vdcores::passes
