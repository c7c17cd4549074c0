// Operators whose results depend on which elements the data picks.
#pragma once

#include <string>

#include "graph/graph.h"

namespace vdcores {

struct ValueOrNumber {
  Value value;
  float number = 0;
};

/// `if_true` where the condition is not zero. All three broadcast.
Value where(Graph& graph, const std::string& name, Value condition, ValueOrNumber if_true,
            ValueOrNumber if_false);

struct Largest {
  Value values, columns;
};

Largest top_k(Graph& graph, const std::string& name, Value x, int k);

/// Where computed indices go, so that loads find them.
struct IndexPlace {
  Value carried;       // the graph's carried indices
  int first = 0;       // of those
  int first_word = 0;  // of the step table, whose words point at them
};

/// The rows of `table`, which is read as `dtype`, that `indices` names. Only those rows are loaded.
Value gather_computed(Graph& graph, const std::string& name, Value table, DType dtype, Value indices,
                      const IndexPlace& place);

}  // namespace vdcores
