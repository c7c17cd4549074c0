// linear(x, w)  ->  linear(x, w, gelu), if it has no gate and another product of its format has one of GELU
//
// That changes no result. But both then call one handler, and a GPU fetches fewer instructions for a layer.

#include <set>

#include "compiler/graph/passes.h"

namespace vdcores::passes {

using ir::Linear;

void share_handlers(ir::Graph& graph) {
  // One with adapters leaves its gate to another operator.
  const auto plain_product = [](ir::Node& node) {
    return node.is<Linear>() && node.inputs[Linear::kDownPool] == ir::kAbsent ? node.as<Linear>() : nullptr;
  };
  const auto format_of = [&](const ir::Node& node) { return graph[node.inputs[Linear::kWeight]].format(); };
  std::set<WeightFormat> with_gelu;
  for (ir::Node& node : graph.nodes)
    if (const Linear* product = plain_product(node); product != nullptr && product->gelu)
      with_gelu.insert(format_of(node));
  for (ir::Node& node : graph.nodes)
    if (Linear* product = plain_product(node); product != nullptr && !product->gate)
      product->gelu = with_gelu.contains(format_of(node));
}

}  // namespace vdcores::passes
