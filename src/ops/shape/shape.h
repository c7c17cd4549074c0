// Operators that rearrange elements, and change none.
#pragma once

#include <span>
#include <string>

#include "graph/graph.h"

namespace vdcores {

Value slice(Graph& graph, const std::string& name, Value x, Region region);
/// These columns of each of `runs` equal runs.
Value slice_runs(Graph& graph, const std::string& name, Value x, Span cols, int runs);
Value concat_rows(Graph& graph, const std::string& name, std::span<const Value> parts);
/// Each part is cut into `runs` equal runs of columns, and the parts' runs alternate.
Value concat_cols(Graph& graph, const std::string& name, std::span<const Value> parts, int runs = 1);
/// The same elements, row after row, in rows of `cols`.
Value reshape(Graph& graph, const std::string& name, Value x, int cols);
Value transpose(Graph& graph, const std::string& name, Value x);
/// A bf16 weight that lies in groups of rows, as a computed value, which any operator can read.
Value unpack(Graph& graph, const std::string& name, Value weight);

/// Stores `value` in `state`. No part is written before the same part of `copy` has been, so all who want the
/// old state must read that.
Value overwrite(Graph& graph, const std::string& name, Value state, Value copy, Value value);

}  // namespace vdcores
