// attention(concat(rope(q, f), rope(k, f), v), cache, zeros)  ->  attention(concat(q, k, v), cache, f)

#include <algorithm>

#include "compiler/graph/attention_inputs.h"
#include "compiler/graph/passes.h"

namespace vdcores::passes {

using ir::Attention;

void fold_rope(Rewriter& graph, ir::Id id) {
  const auto found = BeforeAttention<ir::Rope>::find(graph, id);
  if (!found) return;
  ir::Node fused = graph[id];
  const auto* own = graph[fused.inputs[Attention::kFrequencies]].as<ir::Literal>();
  const bool does_nothing_first =
      own != nullptr && std::ranges::count(own->values, 0) == std::ssize(own->values) &&
      fused.as<Attention>()->rope_scale == 1 && fused.inputs[Attention::kQGain] == ir::kAbsent;
  const ir::Rope &q = *found->q.as<ir::Rope>(), &k = *found->k.as<ir::Rope>();
  const ir::Id frequencies = found->q.inputs[1];
  const bool turns_heads_alike = frequencies == found->k.inputs[1] && q.scale == k.scale &&
                                 q.head_dim == found->head_dim && k.head_dim == found->head_dim &&
                                 can_rotate(graph[frequencies].layout.cols, found->head_dim);
  if (!does_nothing_first || !turns_heads_alike) return;
  fused.inputs[Attention::kFrequencies] = frequencies;
  fused.as<Attention>()->rope_scale = q.scale;
  graph.replace(id, std::move(fused));
  found->bypass(graph);
}

}  // namespace vdcores::passes
