// silu(linear(x, a)) * linear(x, b)  ->  linear(x, a+b, gate=true), and likewise for gelu_tanh
//
// The two weights' rows alternate within each tile, so one thread has both factors of a result.

#include <array>

#include "compiler/graph/passes.h"
#include "ops/linear/linear.h"

namespace vdcores::passes {

void fold_gates(Rewriter& graph, ir::Id id) {
  const auto* product = graph[id].as<ir::Map>();
  const Layout shape = graph[id].layout;
  if (product == nullptr || product->function != Function::kMultiply || shape.cols % kGateRun != 0) return;
  for (const int side : {0, 1}) {
    const ir::Id activated = graph[id].inputs[side], up = graph[id].inputs[1 - side];
    const auto* activation = graph.read_once<ir::Map>(activated);
    if (activation == nullptr) continue;
    const bool gelu = activation->function == Function::kGeluTanh;
    if (!gelu && activation->function != Function::kSilu) continue;
    const std::array siblings = {graph[activated].inputs[0], up};
    if (graph[activated].layout.cols != graph[up].layout.cols) continue;  // one of them broadcasts
    std::optional<ir::Node> fused =
        merged_product(graph, siblings, shape.cols / kGateRun, std::array{activated, id});
    if (!fused) continue;
    fused->as<ir::Linear>()->gate = true;
    fused->as<ir::Linear>()->gelu = gelu;
    fused->layout = shape;
    return graph.replace(id, std::move(*fused));
  }
}

}  // namespace vdcores::passes
