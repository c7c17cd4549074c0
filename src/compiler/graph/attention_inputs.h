// What `fold_rope` and `fold_head_norms` share: finding an operator on both the queries and the keys.
#pragma once

#include <optional>

#include "compiler/graph/rewriter.h"

namespace vdcores::passes {

/// An attention whose queries and keys each come from an `Op`, which nobody else reads.
template <class Op>
struct BeforeAttention {
  static std::optional<BeforeAttention> find(const Rewriter& graph, ir::Id id) {
    const auto* attention = graph[id].as<ir::Attention>();
    if (attention == nullptr) return {};
    const ir::Id qkv = graph[id].inputs[ir::Attention::kQkv];
    const auto* concat = graph.read_once<ir::Concat>(qkv);
    const std::vector<ir::Id>& parts = graph[qkv].inputs;
    if (concat == nullptr || concat->axis != 1 || concat->runs != attention->kv_heads || parts.size() != 3)
      return {};
    const int dim = graph[qkv].layout.cols / (attention->heads + 2 * attention->kv_heads);
    for (const auto& [part, heads] : {std::pair{parts[0], attention->heads}, {parts[1], attention->kv_heads}})
      if (graph.read_once<Op>(part) == nullptr || graph[part].layout.cols != heads * dim ||
          !graph.may_become(part, graph[id].name))
        return {};
    return BeforeAttention{qkv, graph[parts[0]], graph[parts[1]], dim};
  }

  /// Takes both operators out of the graph.
  void bypass(Rewriter& graph) const {
    ir::Node concat = graph[qkv];
    concat.inputs[0] = q.inputs[0];
    concat.inputs[1] = k.inputs[0];
    graph.replace(qkv, std::move(concat));
  }

  ir::Id qkv;
  ir::Node q, k;
  int head_dim;
};

}  // namespace vdcores::passes
