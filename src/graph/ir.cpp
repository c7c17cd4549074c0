#include "graph/ir.h"

#include <algorithm>
#include <utility>

#include "base/require.h"

namespace vdcores::ir {

const char* Node::op_name() const {
  return std::visit([](const auto& which) -> const char* { return which.kName; }, op);
}

graph::Form Node::form() const {
  if (const auto* constant = as<Constant>()) return constant->tensor.form;
  if (const auto* state = as<State>()) return state->tensor.form;
  return is<Weight>() && layout.group > 1 ? graph::Form::kPacked : graph::Form::kPlain;
}

Id Graph::add(Node node) {
  nodes.push_back(std::move(node));
  return size() - 1;
}

void Graph::keep(std::span<const Id> roots) {
  std::vector<bool> is_needed(nodes.size());
  for (std::vector<Id> open(roots.begin(), roots.end()); !open.empty();) {
    const Id id = open.back();
    open.pop_back();
    if (id == kAbsent || is_needed[id]) continue;
    is_needed[id] = true;
    open.insert(open.end(), nodes[id].inputs.begin(), nodes[id].inputs.end());
  }

  // Only a node that a pass has added comes after its reader, so this recurses little.
  std::vector<Node> kept;
  std::vector<Id> moved_to(nodes.size(), kAbsent);
  const auto move = [&](const auto& self, Id id) -> Id {
    if (id == kAbsent) return kAbsent;
    if (moved_to[id] != kAbsent) return moved_to[id];
    for (Id& input : nodes[id].inputs) input = self(self, input);
    kept.push_back(std::move(nodes[id]));
    return moved_to[id] = static_cast<Id>(kept.size()) - 1;
  };
  for (Id id = 0; id < size(); ++id)
    if (is_needed[id]) move(move, id);
  for (Output& output : outputs) output.value = moved_to[output.value];
  nodes = std::move(kept);
}

void Graph::keep_outputs() {
  std::vector<Id> roots(outputs.size());
  std::ranges::transform(outputs, roots.begin(), &Output::value);
  keep(roots);
}

Layout with_rows(Layout layout, int rows) {
  for (int* side : {&layout.rows, &layout.cols}) {
    require(-int64_t{*side} * rows <= INT32_MAX, "{} rows are too many for this graph", rows);
    if (*side < 0) *side *= -rows;
  }
  return layout;
}

void Graph::set_rows(int rows) {
  for (Node& node : nodes) node.layout = with_rows(node.layout, rows);
  for (Output& output : outputs) output.layout = with_rows(output.layout, rows);
}

WeightSpecs Graph::weights() const {
  WeightSpecs specs;
  for (const Node& node : nodes)
    if (const auto* weight = node.as<Weight>()) specs[node.name] = weight->spec;
  return specs;
}

int Graph::computed_indices(int rows) const {
  int count = 0;
  for (const Node& node : nodes)
    if (node.is<Gather>() && !nodes[node.inputs[1]].is<Indices>()) count += with_rows(node.layout, rows).rows;
  return count;
}

std::string joined_name(std::span<const std::string> names) {
  const std::string_view first = names.front();
  const auto all = [&](auto has) { return std::ranges::all_of(names, has); };
  size_t prefix = 0, suffix = 0;
  for (size_t dot = first.find('.'); dot != std::string_view::npos; dot = first.find('.', dot + 1)) {
    if (all([&](std::string_view name) { return name.starts_with(first.substr(0, dot + 1)); })) {
      prefix = dot + 1;
    } else if (all([&](std::string_view name) { return name.substr(prefix).ends_with(first.substr(dot)); })) {
      suffix = first.size() - dot;
      break;
    }
  }
  std::string joined(first.substr(0, prefix));
  for (const std::string& name : names)
    joined.append(&name == names.data() ? "" : "+").append(name, prefix, name.size() - prefix - suffix);
  return joined.append(first.substr(first.size() - suffix));
}

}  // namespace vdcores::ir
