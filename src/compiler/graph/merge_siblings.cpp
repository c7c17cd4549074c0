// concat(linear(x, a), linear(x, b))  ->  linear(x, a+b)
//
// The weights' rows are interleaved as the concat would have interleaved the columns. Siblings that nobody
// wants side by side stay apart: cutting a merged result up again would cost a dependent step.

#include <algorithm>
#include <array>

#include "compiler/graph/passes.h"

namespace vdcores::passes {
namespace {

using ir::Id;
using ir::Linear;

/// The inputs at one place of all siblings, as one weight. Each must be a stored tensor that nobody else
/// reads, or it would be held twice.
std::optional<ir::Node> merged_weight(const Rewriter& graph, std::span<const Id> siblings,
                                      Linear::Place place, int runs) {
  WeightSpec merged{.runs = runs};
  std::vector<std::string> names;
  for (const Id sibling : siblings) {
    const Id id = graph[sibling].inputs[place];
    const auto* weight = graph.read_once<ir::Weight>(id);
    if (weight == nullptr || weight->spec.parts.size() != 1 || weight->spec.offset != 0 ||
        weight->spec.rows() % runs != 0)
      return {};
    if (!names.empty() && weight->spec.format != merged.format) return {};
    merged.parts.push_back(weight->spec.parts.front());
    merged.cols = weight->spec.cols;
    merged.format = weight->spec.format;
    names.push_back(graph[id].name);
  }
  return ir::Node{ir::joined_name(names), ir::Weight{merged}, {}, merged.layout()};
}

bool are_siblings(const Rewriter& graph, Id first, Id other) {
  const auto* linear = graph.read_once<Linear>(other);
  if (linear == nullptr || linear->gate) return false;
  const std::vector<Id>&a = graph[first].inputs, &b = graph[other].inputs;
  return a[Linear::kX] == b[Linear::kX] && a[Linear::kGain] == b[Linear::kGain] &&
         linear->eps == graph[first].as<Linear>()->eps && b[Linear::kAdd] == ir::kAbsent &&
         (a[Linear::kBias] == ir::kAbsent) == (b[Linear::kBias] == ir::kAbsent);
}

}  // namespace

std::optional<ir::Node> merged_product(Rewriter& graph, std::span<const Id> siblings, int runs,
                                       std::span<const Id> also_absorbed) {
  if (graph.is_model() && std::ssize(siblings) > lora::kMostParts) return {};
  std::vector<std::string> names;
  for (const Id sibling : siblings) {
    if (!are_siblings(graph, siblings.front(), sibling)) return {};
    names.push_back(graph[sibling].name);
  }
  ir::Node product = graph[siblings.front()];
  product.name = ir::joined_name(names);
  const auto may_be_absorbed = [&](Id id) { return graph.may_become(id, product.name); };
  if (!std::ranges::all_of(siblings, may_be_absorbed) || !std::ranges::all_of(also_absorbed, may_be_absorbed))
    return {};

  std::optional<ir::Node> weight = merged_weight(graph, siblings, Linear::kWeight, runs),
                          bias = merged_weight(graph, siblings, Linear::kBias, runs);
  if (!weight || (!bias && product.inputs[Linear::kBias] != ir::kAbsent)) return {};
  product.layout.cols = weight->layout.rows;
  product.inputs[Linear::kWeight] = graph.add(std::move(*weight));
  if (bias) product.inputs[Linear::kBias] = graph.add(std::move(*bias));
  return product;
}

void merge_siblings(Rewriter& graph, Id id) {
  const auto* concat = graph[id].as<ir::Concat>();
  if (concat == nullptr || concat->axis != 1) return;
  const std::vector<Id> siblings = graph[id].inputs;
  if (std::optional<ir::Node> product = merged_product(graph, siblings, concat->runs, std::array{id}))
    graph.replace(id, std::move(*product));
}

}  // namespace vdcores::passes
