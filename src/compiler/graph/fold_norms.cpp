// linear(rms_norm(x, g), w)  ->  linear(x, w, gain=g), and likewise for experts
//
// The norm is one factor for each row, so the product applies it to its sums and nobody waits for it.

#include <algorithm>

#include "compiler/graph/passes.h"

namespace vdcores::passes {

using ir::Linear;

void fold_norms(Rewriter& graph, ir::Id id) {
  const ir::Node norm = graph[id];
  if (!norm.is<ir::RmsNorm>()) return;
  const std::vector<ir::Id> products = graph.readers(id);
  const auto can_take_it = [&](ir::Id reader) {
    if (reader == ir::kAbsent || !graph[reader].is<Linear, ir::Experts>()) return false;
    const std::vector<ir::Id>& inputs = graph[reader].inputs;
    return inputs[Linear::kX] == id && std::ranges::count(inputs, id) == 1 &&
           inputs[Linear::kGain] == ir::kAbsent && graph.may_become(id, graph[reader].name);
  };
  if (!std::ranges::all_of(products, can_take_it)) return;
  for (const ir::Id product : products) {
    ir::Node fused = graph[product];
    fused.inputs[Linear::kX] = norm.inputs[0];
    fused.inputs[Linear::kGain] = norm.inputs[1];
    (fused.is<Linear>() ? fused.as<Linear>()->eps : fused.as<ir::Experts>()->eps) =
        norm.as<ir::RmsNorm>()->eps;
    graph.replace(product, std::move(fused));
  }
}

}  // namespace vdcores::passes
