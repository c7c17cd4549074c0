// concat(rms_norm(x, g), rms_norm(y, h), ...)  ->  joined_norms(x, g, y, h, ...)
//
// The norms then run at once on different cores, and nothing copies their results.

#include "compiler/graph/passes.h"

namespace vdcores::passes {

void join_norms(Rewriter& graph, ir::Id id) {
  const auto* concat = graph[id].as<ir::Concat>();
  if (concat == nullptr || concat->axis != 1 || concat->runs != 1) return;
  ir::Node fused = graph[id];
  const auto* first = graph.read_once<ir::RmsNorm>(fused.inputs.front());
  std::vector<ir::Id> inputs;
  for (const ir::Id part : fused.inputs) {
    const auto* norm = graph.read_once<ir::RmsNorm>(part);
    if (norm == nullptr || norm->eps != first->eps || !graph.may_become(part, fused.name)) return;
    inputs.insert(inputs.end(), graph[part].inputs.begin(), graph[part].inputs.end());
  }
  fused.op = ir::JoinedNorms{first->eps};
  fused.inputs = std::move(inputs);
  graph.replace(id, std::move(fused));
}

}  // namespace vdcores::passes
