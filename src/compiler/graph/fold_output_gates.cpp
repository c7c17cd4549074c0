// q, g = split(y, {dim, dim})
// attention(concat(q, k, v)) * sigmoid(g)  ->  attention(concat(y, k, v), gated=true)

#include <algorithm>
#include <array>

#include "compiler/graph/attention_inputs.h"
#include "compiler/graph/passes.h"

namespace vdcores::passes {

using ir::Attention;

void fold_output_gates(Rewriter& graph, ir::Id id) {
  const auto* product = graph[id].as<ir::Map>();
  if (product == nullptr || product->function != Function::kMultiply) return;
  for (const int side : {0, 1}) {
    const ir::Id mixed = graph[id].inputs[side], factor = graph[id].inputs[1 - side];
    const auto* attention = graph.read_once<Attention>(mixed);
    const auto* sigmoid = graph.read_once<ir::Map>(factor);
    if (attention == nullptr || sigmoid == nullptr || sigmoid->function != Function::kSigmoid) continue;
    const std::vector<ir::Id> parts = parts_of_attention(graph, mixed);
    const int heads = attention->heads, dim = graph[mixed].layout.cols / heads;
    if (parts.empty() || !is_large_head(dim)) continue;
    const ir::Id queries = parts[0], gates = graph[factor].inputs[0];
    const auto is_half = [&](ir::Id half, int begin) {
      const auto* slice = graph.read_once<ir::Slice>(half);
      return slice != nullptr && slice->axis == 1 && slice->runs == heads && slice->span.begin == begin &&
             slice->span.size == dim && graph[graph[half].inputs[0]].layout.cols == 2 * heads * dim;
    };
    const auto may_be_absorbed = [&](ir::Id other) { return graph.may_become(other, graph[mixed].name); };
    if (!is_half(queries, 0) || !is_half(gates, dim) || graph[queries].inputs != graph[gates].inputs ||
        !std::ranges::all_of(std::array{id, factor, queries, gates}, may_be_absorbed))
      continue;

    ir::Node fused = graph[mixed];
    fused.as<Attention>()->gated = true;
    const ir::Id qkv = fused.inputs[Attention::kQkv];
    ir::Node concat = graph[qkv];
    concat.inputs[0] = graph[queries].inputs[0];
    concat.layout.cols += heads * dim;
    graph.replace(qkv, std::move(concat));
    return graph.replace(id, std::move(fused));
  }
}

}  // namespace vdcores::passes
