// attention(concat(head_norm(q, a), head_norm(k, b), v))  ->  attention(concat(q, k, v), q_gain=a, k_gain=b)

#include "compiler/graph/attention_inputs.h"
#include "compiler/graph/passes.h"

namespace vdcores::passes {

using ir::Attention;

void fold_head_norms(Rewriter& graph, ir::Id id) {
  const auto found = BeforeAttention<ir::HeadNorm>::find(graph, id);
  if (!found) return;
  ir::Node fused = graph[id];
  const ir::Id q_gain = found->q.inputs[1], k_gain = found->k.inputs[1];
  const float eps = found->q.as<ir::HeadNorm>()->eps;
  if (fused.inputs[Attention::kQGain] != ir::kAbsent || fused.inputs[Attention::kSinks] != ir::kAbsent ||
      eps != found->k.as<ir::HeadNorm>()->eps || graph[q_gain].layout.cols != found->head_dim ||
      graph[k_gain].layout.cols != found->head_dim)
    return;
  fused.inputs[Attention::kQGain] = q_gain;
  if (!fused.as<Attention>()->borrows_cache) fused.inputs[Attention::kKGain] = k_gain;
  fused.as<Attention>()->eps = eps;
  graph.replace(id, std::move(fused));
  found->bypass(graph);
}

}  // namespace vdcores::passes
