#pragma once

#include <span>
#include <string>
#include <vector>

#include "graph/ir.h"
#include "graph/schedule.h"

namespace vdcores::passes {

/// A graph while a pass changes it. It knows each node's readers, and drops the nodes that lose their last.
class Rewriter {
 public:
  /// Shows `visit` each node in order. Operators that `rules` tell apart are not fused.
  template <class Visit>
  static void run(ir::Graph& graph, std::span<const Schedule::Rule> rules, Visit visit) {
    Rewriter rewriter(graph, rules);
    for (ir::Id id = 0, end = graph.size(); id < end; ++id) visit(rewriter, id);
    graph.keep(rewriter.roots_);
  }

  /// The reference lasts until the next `add`.
  const ir::Node& operator[](ir::Id id) const { return graph_[id]; }
  bool is_model() const { return graph_.is_model; }

  /// Once for each input that is `id`. An output counts as a reader, and is `ir::kAbsent` here.
  const std::vector<ir::Id>& readers(ir::Id id) const { return readers_[id]; }
  /// The attributes of `id`, if it is an `Op` that has one reader; else null.
  template <class Op>
  const Op* read_once(ir::Id id) const {
    return id != ir::kAbsent && readers_[id].size() == 1 ? graph_[id].as<Op>() : nullptr;
  }
  /// Whether the schedule would still mean the same if `id` became part of an operator of this name.
  bool may_become(ir::Id id, const std::string& name) const;

  ir::Id add(ir::Node node);
  /// The readers of `id` read `node` from now on.
  void replace(ir::Id id, ir::Node node);

 private:
  Rewriter(ir::Graph& graph, std::span<const Schedule::Rule> rules);
  void link(ir::Id reader);
  void unlink(ir::Id reader, const std::vector<ir::Id>& inputs);

  ir::Graph& graph_;
  std::span<const Schedule::Rule> rules_;
  std::vector<std::vector<ir::Id>> readers_;
  std::vector<ir::Id> roots_;  // outputs, and what nobody read to begin with, such as updates
};

}  // namespace vdcores::passes
