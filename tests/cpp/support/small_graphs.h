// Operators that tests cut into tasks as they please. They borrow built-in handlers, so every back end has
// them.
#pragma once

#include <gmock/gmock.h>

#include <string>

#include "graph/graph.h"

namespace vdcores::testing {

/// Into a grid of tasks. Columns are cut at multiples of 8.
struct Cut {
  int row_blocks = 1;
  int col_blocks = 1;
  int chunk_rows = 1;  // of a copy
  int chunk_cols = 64;
};

/// A stream of bf16, passed on.
Value copy(Graph& graph, const std::string& name, Value x, Cut cut = {});
/// The same for one task that is placed by hand.
void copy_on(Graph& graph, int core, const std::string& name, const Range& from, const Range& to);
/// Two streams of f32, added. `b` may be none.
Value sum(Graph& graph, const std::string& name, Value a, Value b, Cut cut = {});

Value bf16_input(Graph& graph, const std::string& name, int rows, int cols);
/// A weight for `linear`.
Value weight(Graph& graph, const std::string& name, int rows, int cols);
/// Exports a value to an f32 argument.
void output(Graph& graph, const std::string& name, Value value);

/// Matches a function that throws an `InputError` with this in its message.
inline auto refuses(const std::string& part) {
  return ::testing::ThrowsMessage<InputError>(::testing::HasSubstr(part));
}

}  // namespace vdcores::testing
