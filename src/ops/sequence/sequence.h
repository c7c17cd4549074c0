// Operators, other than attention, that know where a row lies in its sequence.
#pragma once

#include <string>

#include "graph/graph.h"
#include "ops/sequence/handlers.h"

namespace vdcores {

/// Where a step table has, for each row, a `RowInSequence` and the row of state before its sequence.
struct RowTable {
  int records = 0;
  int blocks = 0;
};

Value rope(Graph& graph, const std::string& name, Value x, Value frequencies, int head_dim, float scale,
           RowTable table);

Value grow_queries(Graph& graph, const std::string& name, Value qkv, GrowQueries::Args how, RowTable table);

/// For each row, the one before it in its sequence. `blocks` is f32 state with the latest rows of each.
Value previous_rows(Graph& graph, const std::string& name, Value x, Value blocks, RowTable table);

}  // namespace vdcores
