// linear(x, w) + r  ->  linear(x, w, add=r), and likewise for experts

#include <algorithm>

#include "compiler/graph/passes.h"

namespace vdcores::passes {

using ir::Linear;

void fold_residuals(Rewriter& graph, ir::Id id) {
  const auto* sum = graph[id].as<ir::Map>();
  if (sum == nullptr || sum->function != Function::kAdd) return;
  const auto [earlier, later] = std::ranges::minmax(graph[id].inputs);
  if (earlier == ir::kAbsent) return;
  // Of two products the later takes the other, which is then ready.
  for (const auto& [product, addend] : {std::pair{later, earlier}, std::pair{earlier, later}}) {
    const auto* linear = graph.read_once<Linear>(product);
    // Adapters add their term before a gate, and after an addend.
    if (linear != nullptr ? linear->gate : graph.read_once<ir::Experts>(product) == nullptr) continue;
    ir::Node fused = graph[product];
    const Layout& shape = graph[addend].layout;
    if (shape.rows != fused.layout.rows || shape.cols != fused.layout.cols ||
        fused.inputs[Linear::kAdd] != ir::kAbsent || !graph.may_become(id, fused.name))
      continue;
    fused.inputs[Linear::kAdd] = addend;
    return graph.replace(id, std::move(fused));
  }
}

}  // namespace vdcores::passes
