// What the passes that fold operators into attention share.
#pragma once

#include <optional>
#include <vector>

#include "compiler/graph/rewriter.h"

namespace vdcores::passes {

/// The queries, keys and values of an attention that alone reads them through a concat; else none. One that
/// borrows its cache has only queries.
inline std::vector<ir::Id> parts_of_attention(const Rewriter& graph, ir::Id id) {
  const auto* attention = graph[id].as<ir::Attention>();
  if (attention == nullptr || attention->gated) return {};
  const ir::Id qkv = graph[id].inputs[ir::Attention::kQkv];
  const auto* concat = graph.read_once<ir::Concat>(qkv);
  const std::vector<ir::Id>& parts = graph[qkv].inputs;
  if (concat == nullptr || concat->axis != 1 || concat->runs != attention->kv_heads ||
      parts.size() != (attention->borrows_cache ? 1 : 3))
    return {};
  const int dim = graph[id].layout.cols / attention->heads;
  for (size_t place = 0; place < parts.size(); ++place)
    if (graph[parts[place]].layout.cols != (place == 0 ? attention->heads : attention->kv_heads) * dim)
      return {};
  return parts;
}

/// An attention whose queries and keys each come from an `Op`, which nobody else reads. Without keys, `k` is
/// `q`.
template <class Op>
struct BeforeAttention {
  static std::optional<BeforeAttention> find(const Rewriter& graph, ir::Id id) {
    const std::vector<ir::Id> parts = parts_of_attention(graph, id);
    if (parts.empty()) return {};
    const ir::Id q = parts[0], k = parts.size() > 1 ? parts[1] : q;
    for (const ir::Id part : {q, k})
      if (graph.read_once<Op>(part) == nullptr || !graph.may_become(part, graph[id].name)) return {};
    return BeforeAttention{graph[id].inputs[ir::Attention::kQkv], graph[q], graph[k],
                           graph[id].layout.cols / graph[id].as<ir::Attention>()->heads};
  }

  /// Takes both operators out of the graph.
  void bypass(Rewriter& graph) const {
    ir::Node concat = graph[qkv];
    concat.inputs[0] = q.inputs[0];
    if (concat.inputs.size() > 1) concat.inputs[1] = k.inputs[0];
    graph.replace(qkv, std::move(concat));
  }

  ir::Id qkv;
  ir::Node q, k;
  int head_dim;
};

}  // namespace vdcores::passes
