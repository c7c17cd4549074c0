// attention(concat(q, k, head_norm(v, ones)))  ->  attention(concat(q, k, v), norms_values=true)
// attention(concat(q, k, k))                   ->  attention(concat(q, k), key_is_value=true)

#include "compiler/graph/attention_inputs.h"
#include "compiler/graph/passes.h"

namespace vdcores::passes {

using ir::Attention;

void fold_values(Rewriter& graph, ir::Id id) {
  const std::vector<ir::Id> parts = parts_of_attention(graph, id);
  if (parts.size() != 3) return;
  ir::Node fused = graph[id];
  Attention& attention = *fused.as<Attention>();
  const ir::Id qkv = fused.inputs[Attention::kQkv];
  ir::Node concat = graph[qkv];
  if (const auto* norm = graph.read_once<ir::HeadNorm>(parts[2])) {
    const auto* gain = graph[graph[parts[2]].inputs[1]].as<ir::Literal>();
    const std::vector<float> ones(fused.layout.cols / attention.heads, 1);
    if (gain == nullptr || gain->values != ones || !graph.may_become(parts[2], fused.name) ||
        (fused.inputs[Attention::kQGain] != ir::kAbsent && norm->eps != attention.eps))
      return;
    attention.norms_values = true;
    attention.eps = norm->eps;
    concat.inputs[2] = graph[parts[2]].inputs[0];
  }
  if (concat.inputs[1] == concat.inputs[2]) {
    attention.key_is_value = true;
    concat.inputs.pop_back();
    concat.layout.cols -= graph[parts[2]].layout.cols;
  }
  graph.replace(id, std::move(fused));
  graph.replace(qkv, std::move(concat));
}

}  // namespace vdcores::passes
