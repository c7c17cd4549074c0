#include "compiler/graph/rewriter.h"

#include <algorithm>
#include <utility>

namespace vdcores::passes {

using ir::Id;

Rewriter::Rewriter(ir::Graph& graph, std::span<const Schedule::Rule> rules)
    : graph_(graph), rules_(rules), readers_(graph.nodes.size()) {
  for (Id id = 0; id < graph.size(); ++id) link(id);
  for (const ir::Output& output : graph.outputs) {
    readers_[output.value].push_back(ir::kAbsent);
    roots_.push_back(output.value);
  }
  for (Id id = 0; id < graph.size(); ++id)
    if (readers_[id].empty()) roots_.push_back(id);
}

bool Rewriter::may_become(Id id, const std::string& name) const {
  return std::ranges::all_of(rules_, [&](const Schedule::Rule& rule) {
    return rule.matches(graph_[id].name) == rule.matches(name);
  });
}

Id Rewriter::add(ir::Node node) {
  const Id id = graph_.add(std::move(node));
  readers_.emplace_back();
  link(id);
  return id;
}

void Rewriter::replace(Id id, ir::Node node) {
  const ir::Node old = std::exchange(graph_[id], std::move(node));
  link(id);
  unlink(id, old.inputs);
}

void Rewriter::link(Id reader) {
  for (const Id input : graph_[reader].inputs)
    if (input != ir::kAbsent) readers_[input].push_back(reader);
}

void Rewriter::unlink(Id reader, const std::vector<Id>& inputs) {
  for (const Id input : inputs) {
    if (input == ir::kAbsent) continue;
    readers_[input].erase(std::ranges::find(readers_[input], reader));
    if (readers_[input].empty()) unlink(input, graph_[input].inputs);
  }
}

}  // namespace vdcores::passes
