// linear(x, w) + b  ->  linear(x, w, bias=b)

#include "compiler/graph/passes.h"

namespace vdcores::passes {

using ir::Linear;

void fold_biases(Rewriter& graph, ir::Id id) {
  const auto* sum = graph[id].as<ir::Map>();
  if (sum == nullptr || sum->function != Function::kAdd) return;
  for (const int side : {0, 1}) {
    const ir::Id product = graph[id].inputs[side], bias = graph[id].inputs[1 - side];
    const auto* linear = graph.read_once<Linear>(product);
    if (linear == nullptr || linear->gate || bias == ir::kAbsent) continue;
    ir::Node fused = graph[product];
    // A product reads its bias as bf16, which would round any other.
    const Layout row{DType::kBf16, 1, fused.layout.cols};
    if (!graph[bias].is_constant() || graph[bias].layout != row ||
        fused.inputs[Linear::kBias] != ir::kAbsent || !graph.may_become(id, fused.name))
      continue;
    fused.inputs[Linear::kBias] = bias;
    return graph.replace(id, std::move(fused));
  }
}

}  // namespace vdcores::passes
