// rms_norm(x, g) + r         ->  add_norm(x, g, r)
// add_norm(x, g, r) * factor  ->  add_norm(x, g, r, factor), for one stored number

#include "compiler/graph/passes.h"

namespace vdcores::passes {

using ir::AddNorm;

void fold_post_norms(Rewriter& graph, ir::Id id) {
  const auto* map = graph[id].as<ir::Map>();
  if (map == nullptr || graph[id].inputs.size() != 2) return;
  for (const int side : {1, 0}) {
    const ir::Id normed = graph[id].inputs[side], other = graph[id].inputs[1 - side];
    if (normed == ir::kAbsent || other == ir::kAbsent || !graph.may_become(id, graph[normed].name)) continue;
    ir::Node fused = graph[normed];
    const Layout& shape = graph[other].layout;
    if (const auto* norm = graph.read_once<ir::RmsNorm>(normed);
        norm != nullptr && map->function == Function::kAdd && shape.rows == fused.layout.rows &&
        shape.cols == fused.layout.cols) {
      fused.op = AddNorm{norm->eps};
      fused.inputs.insert(fused.inputs.end(), {other, ir::kAbsent});
      return graph.replace(id, std::move(fused));
    }
    if (graph.read_once<AddNorm>(normed) != nullptr && map->function == Function::kMultiply &&
        fused.inputs[AddNorm::kFactor] == ir::kAbsent && graph[other].is_constant() &&
        shape == Layout{DType::kBf16, 1, 1}) {
      fused.inputs[AddNorm::kFactor] = other;
      return graph.replace(id, std::move(fused));
    }
  }
}

}  // namespace vdcores::passes
