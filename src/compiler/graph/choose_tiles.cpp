// linear(x, w)  ->  linear(x, w, tile=128, k_splits=2), for a product that is wide on this machine

#include "compiler/graph/passes.h"
#include "ops/linear/linear.h"

namespace vdcores::passes {

using ir::Linear;

void choose_tiles(ir::Graph& graph, const Machine& machine, const Schedule& schedule) {
  for (ir::Node& node : graph.nodes) {
    auto* linear = node.as<Linear>();
    // One with adapters becomes three operators, which divide the cores among them.
    if (linear == nullptr || node.inputs[Linear::kDownPool] != ir::kAbsent) continue;
    const Layout& weight = graph[node.inputs[Linear::kWeight]].layout;
    const auto has = [&](int place) { return node.inputs[place] != ir::kAbsent; };
    linear->wide = wide_tiling(machine, schedule.of(node.name),
                               {.rows = node.layout.rows,
                                .k = weight.cols,
                                .weight_rows = weight.rows,
                                .gate = linear->gate,
                                .has_norm = has(Linear::kGain),
                                .has_bias = has(Linear::kBias),
                                .has_addend = has(Linear::kAdd),
                                .rounds_parts = graph.is_model});
  }
}

}  // namespace vdcores::passes
