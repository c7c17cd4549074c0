#include "api/builder.h"

#include <algorithm>
#include <utility>

#include "compiler/graph/expand.h"

namespace vdcores::graph {
namespace {

bool follows_sequences(const ir::Node& node) {
  return node.is<ir::Attention, ir::Rope, ir::Previous, ir::DeltaRule>();
}

/// A side that grows with the run's rows shows in two trials of different sizes.
Layout shape_of(const ir::Graph& graph, const ir::Node& node) {
  constexpr int kFewer = 16, kMore = 2 * kFewer;
  const auto trial = [&](int rows) { return Trial(graph, node, Machine::cpu(1), {}, {rows}); };
  if (std::ranges::none_of(node.inputs,
                           [&](ir::Id id) { return id != ir::kAbsent && graph[id].follows_rows(); })) {
    const Trial only = trial(1);
    return {node.layout.dtype, only.rows, only.cols};
  }
  const Trial fewer = trial(kFewer), more = trial(kMore);
  const auto side = [&](int small, int large) {
    require(small == large || (small % kFewer == 0 && large == 2 * small),
            "{}: each side of a result must be fixed, or a multiple of the run's rows", node.name);
    return small == large ? small : -small / kFewer;
  };
  return {node.layout.dtype, side(fewer.rows, more.rows), side(fewer.cols, more.cols)};
}

}  // namespace

int sequence_rows(const ir::Graph& graph) {
  const auto found = std::ranges::find_if(graph.nodes, follows_sequences);
  return found == graph.nodes.end() ? 0 : found->layout.rows;
}

Builder& Builder::of(const std::string& user, const std::vector<Value>& operands, size_t required) {
  const auto is_given = [](const Value& value) { return static_cast<bool>(value); };
  const auto first = std::ranges::find_if(operands, is_given);
  require(first != operands.end() && std::ranges::all_of(std::span(operands).first(required), is_given),
          "{}: an operand is missing", user);
  return *first->builder_;
}

const ir::Node& Builder::node_of(const Value& value) {
  require(static_cast<bool>(value), "a value is needed, and none was given");
  return value.builder_->graph[value.id_];
}

void Builder::check_name(const std::string& name) const {
  require(!name.empty(), "an input, output or constant needs a name");
  require(!names.contains(name), "the graph has a '{}' already", name);
}

std::string Builder::free_name(const std::string& stem) const {
  std::string name = stem;
  for (int number = graph.size(); names.contains(name); ++number) name = fmt::format("{}_{}", stem, number);
  return name;
}

ir::Id Builder::id_of(const Value& value, const std::string& user) const {
  require(value.builder_.get() == this, "{}: '{}' belongs to another graph", user, value.name());
  return value.id_;
}

Value Builder::value_of(ir::Id id) {
  Value value;
  value.builder_ = shared_from_this();
  value.id_ = id;
  return value;
}

Value Builder::append(ir::Node node) {
  check_name(node.name);
  names[node.name] = graph.size();
  return value_of(graph.add(std::move(node)));
}

Value Builder::apply(std::string name, ir::Op op, const std::vector<Value>& operands, DType result) {
  ir::Node node{std::move(name), std::move(op), {}, {result}};
  const std::string stem = node.is<ir::Call>() ? node.as<ir::Call>()->op : node.op_name();
  for (int number = graph.size(); node.name.empty(); ++number)
    if (const std::string usual = fmt::format("{}_{}", stem, number); !names.contains(usual))
      node.name = usual;
  check_name(node.name);
  for (const Value& operand : operands)
    node.inputs.push_back(operand ? id_of(operand, node.name) : ir::kAbsent);
  node.layout = shape_of(graph, node);
  if (follows_sequences(node)) {
    const int rows = sequence_rows(graph);
    require(rows == 0 || rows == node.layout.rows,
            "{}: '{}' has {} rows, but the graph's other attention or rope has {}", node.name,
            operands[0].name(), node.layout.rows, rows);
  }
  return append(std::move(node));
}

Value Builder::literal(const std::string& stem, const std::vector<float>& values) {
  const auto [entry, is_new] = literals_.try_emplace(values, graph.size());
  if (!is_new) return value_of(entry->second);
  return append(
      {free_name(stem), ir::Literal{values}, {}, {DType::kF32, 1, static_cast<int>(values.size())}});
}

void Builder::add_output(ir::Output output) {
  names[output.name] = output.value;
  graph.outputs.push_back(std::move(output));
}

}  // namespace vdcores::graph
