#pragma once

#include <string>

#include "graph/graph.h"
#include "ops/recurrent/plan.h"

namespace vdcores {

struct DeltaOperands {
  Value inputs;  // all heads' queries, then their keys, their values, and their output gates
  Value blocks;  // f32 state, with a row of `Shape::block_floats` for each sequence
  Value gates;   // b of each value head, and then a
  Value taps;    // the convolution's: for each value head, a row for each column of its query, key and value
  Value constants;  // the norm's gain, A_log and dt_bias, in one row
  float eps = 0;
};

/// The causal convolution, the gated delta rule and the gated norm. The operands have the plan's sizes.
Value delta_rule(Graph& graph, const std::string& name, const DeltaPlan& plan, const DeltaOperands& operands);

}  // namespace vdcores
