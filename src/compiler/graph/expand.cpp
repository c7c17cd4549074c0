#include "compiler/graph/expand.h"

#include <algorithm>
#include <set>

#include "compiler/graph/passes.h"
#include "ops/copy.h"
#include "ops/plugin.h"
#include "ops/shape/shape.h"

namespace vdcores {
namespace {

using ir::Id;

/// Calls `visit(port, range)` for every input of every task.
template <class Visit>
void each_read(const Graph& tasks, Visit visit) {
  for (const Node& node : tasks.nodes())
    for (const TaskSpec& task : node.lower(tasks.machine(), tasks.schedule()).take())
      for (size_t port = 0; port < task.ports.size(); ++port)
        if (!node.ports[port].is_output && task.ports[port].value >= 0)
          visit(node.ports[port], task.ports[port]);
}

/// A leaf, or what stands for a computed value in a trial.
Value declare(Graph& tasks, const ir::Node& node, const Layout& layout) {
  if (node.is<ir::State>()) return tasks.state(node.name, layout);
  if (node.format() != WeightFormat::kBf16)
    return weight_constant(tasks, node.name, layout.rows, layout.cols, node.format());
  return node.is_external() ? tasks.constant(node.name, layout)
                            : tasks.result(node.name, layout.rows, layout.cols);
}

/// Spares the trial for most of a model: its weights, caches and frequencies are made for their readers.
bool surely_reads_in_place(const ir::Graph& graph, const ir::Node& node, size_t place) {
  const Id id = node.inputs[place];
  if (id == ir::kAbsent || !graph[id].is_external()) return true;
  const ir::Node& input = graph[id];
  if (!graph.is_model || (plugin().changes_models && !node.is<ir::Gather>())) return false;
  if (node.is<ir::Experts>())
    return input.is<ir::Weight>() && place != ir::Experts::kX && place != ir::Experts::kAdd &&
           place != ir::Experts::kLogits;
  if (input.form() == graph::Form::kPacked)
    return node.is<ir::Gather>() || (node.is<ir::Linear>() && place == ir::Linear::kWeight);
  if (node.is<ir::Linear>())
    return place != ir::Linear::kX && place != ir::Linear::kAdd && input.layout.dtype == DType::kBf16;
  if (node.is<ir::AddNorm>()) return place != ir::AddNorm::kAdd && input.layout.dtype == DType::kBf16;
  if (node.is<ir::Attention>())
    return place != ir::Attention::kQkv &&
           input.layout.dtype == (place == ir::Attention::kFrequencies ? DType::kF32 : DType::kBf16);
  return node.is<ir::Gather>();
}

class Expander {
 public:
  Expander(const ir::Graph& graph, Expansion& to)
      : graph_(graph), to_(to), results_(graph.nodes.size()), copies_(graph.nodes.size()) {}

  std::vector<Value> run() {
    std::set<std::string> bound;
    for (Id id = 0; id < graph_.size(); ++id) {
      const ir::Node& node = graph_[id];
      if (node.is<ir::Indices>()) to_.first_index[id] = to_.format.layout.reserve(node.layout.cols);
      require(!node.is_external() || bound.insert(node.name).second, "the graph has two tensors named '{}'",
              node.name);
    }
    for (Id id = 0; id < graph_.size(); ++id) {
      const int first = operators();
      results_[id] = results_of(graph_[id]);
      place({first, operators() - first}, graph_[id]);
    }
    std::vector<Value> outputs;
    outputs.reserve(graph_.outputs.size());
    for (const ir::Output& output : graph_.outputs) outputs.push_back(computed(output.value));
    return outputs;
  }

 private:
  int operators() const { return static_cast<int>(to_.tasks.nodes().size()); }

  void place(Span added, const ir::Node& node) {
    const ir::Placement& placement = node.placement;
    // Experts divide their cores among their operators themselves.
    if (placement.cores.size > 0 && !node.is<ir::Experts>()) to_.tasks.confine(added, placement.cores);
    if (placement.joins_phase) to_.tasks.join_phase(added.begin - 1);
    if (placement.fills_wait) to_.side_work += added.size;
  }

  std::vector<Value> results_of(const ir::Node& node) {
    if (node.is<ir::Input>()) return {to_.tasks.argument(node.name, node.layout)};
    if (node.inputs.empty()) return {declare(to_.tasks, node, node.layout)};
    if (const auto* result = node.as<ir::Result>()) return {results_[node.inputs[0]][result->index]};
    const std::vector<bool> needs_copy = copies_for(node);
    std::vector<Value> inputs;
    for (const Id id : node.inputs)
      inputs.push_back(id == ir::kAbsent           ? Value{}
                       : needs_copy[inputs.size()] ? computed(id)
                                                   : results_[id][0]);
    return expand_node(to_, graph_, node, inputs);
  }

  std::vector<bool> copies_for(const ir::Node& node) const {
    for (size_t place = 0; place < node.inputs.size(); ++place)
      if (!surely_reads_in_place(graph_, node, place))
        return Trial(graph_, node, to_.tasks.machine(), to_.tasks.schedule(), to_.shape).needs_copy;
    return std::vector<bool>(node.inputs.size());
  }

  /// The value itself, or its one copy if it is external.
  Value computed(Id id) {
    const ir::Node& node = graph_[id];
    if (!node.is_external()) return results_[id][0];
    if (copies_[id]) return copies_[id];
    const std::string name = node.name + ".copy";
    return copies_[id] = node.form() == graph::Form::kPacked
                             ? unpack(to_.tasks, name, results_[id][0])
                             : copy(to_.tasks, name, results_[id][0], node.layout.dtype, node.layout.rows);
  }

  const ir::Graph& graph_;
  Expansion& to_;
  std::vector<std::vector<Value>> results_;
  std::vector<Value> copies_;
};

}  // namespace

void Expansion::carry_indices_in(const std::string& name, const Layout& layout, int first_free) {
  carried = tasks.state(name, layout);
  tasks.carry_indices_in(carried);
  next_carried = first_free;
}

std::vector<Value> expand(ir::Graph graph, Expansion& to, int lora_tiles) {
  const Schedule& schedule = to.tasks.schedule();
  graph.set_rows(to.shape.rows);
  if (graph.is_model) to.tasks.mark_as_tuned();
  if (to.shape.lora_depth > 0) passes::insert_adapters(graph, lora_tiles);
  // A plugin's product cuts itself.
  if (!graph.is_model || !plugin().changes_models) {
    passes::choose_tiles(graph, to.tasks.machine(), schedule);
    // The halves of a norm add its squares in an order that depends on the rows.
    if (schedule.fusions.split_norms && !schedule.deterministic)
      passes::Rewriter::run(graph, {}, passes::split_norms);
    passes::share_handlers(graph);
    passes::set_apart(graph, to.tasks.machine(), schedule);
  }
  return Expander(graph, to).run();
}

// A task has a store for each form in which its result is read, and for each output. Where those are too
// many, the outputs are made of copies.
void export_outputs(Graph& tasks, std::span<const ir::Output> outputs, std::span<const Value> values) {
  std::map<int, std::set<std::pair<DType, int>>> forms;  // by value
  each_read(tasks, [&](const PortInfo& port, const Range& range) {
    forms[range.value].emplace(port.dtype, range.group);
  });
  for (size_t index = 0; index < outputs.size(); ++index) {
    const ir::Output& output = outputs[index];
    Value value = values[index];
    const auto exports = std::ranges::count(values, value.id, &Value::id);
    if (exports + std::ssize(forms[value.id]) > kMaxStores && output.layout.dtype != DType::kI32)
      value = copy(tasks, output.name + ".copy", value, output.layout.dtype, value.rows);
    tasks.export_to(value, tasks.argument(output.name, output.layout));
  }
}

Trial::Trial(const ir::Graph& graph, const ir::Node& node, const Machine& machine, const Schedule& schedule,
             StepShape shape)
    : needs_copy(node.inputs.size()) {
  Expansion trial(machine, schedule, shape);
  trial.carry_indices_in("", {DType::kI32, 1, INT32_MAX / 8}, 0);
  std::vector<Value> inputs;
  inputs.reserve(node.inputs.size());
  for (const Id id : node.inputs)
    inputs.push_back(id == ir::kAbsent
                         ? Value{}
                         : declare(trial.tasks, graph[id], ir::with_rows(graph[id].layout, shape.rows)));
  const Value result = expand_node(trial, graph, node, inputs).front();
  require(result.id >= 0 && std::ranges::count(inputs, result.id, &Value::id) == 0,
          "{}: an operator must return a value that it writes", node.name);
  rows = result.rows, cols = result.cols;
  // Cutting a larger one into tasks would exhaust the host.
  constexpr int64_t kMostElements = int64_t{1} << 32;
  require(int64_t{rows} * cols <= kMostElements, "'{}' is {} x {}, but a value has at most {} elements",
          node.name, rows, cols, kMostElements);

  each_read(trial.tasks, [&](const PortInfo& port, const Range& range) {
    const auto place = std::ranges::find(inputs, range.value, &Value::id) - inputs.begin();
    if (place == std::ssize(inputs)) return;
    const ir::Node& input = graph[node.inputs[place]];
    const Layout& layout = input.layout;
    require(!input.is<ir::Indices>() && (layout.dtype == DType::kI32) == (port.dtype == DType::kI32),
            "{}: cannot read '{}', which is {}, as {}", node.name, input.name, name_of(layout.dtype),
            name_of(port.dtype));
    const bool picks_rows = range.gather && !range.gather->whole_groups && range.group == 1;
    if (!input.is_external() || input.format() != WeightFormat::kBf16 ||
        (layout.dtype == port.dtype && (layout.group == range.group || picks_rows)))
      return;
    require(input.form() == graph::Form::kPlain || input.is<ir::Weight>(),
            "{}: '{}' is packed or paged, and a plain tensor is needed", node.name, input.name);
    needs_copy[place] = true;
  });
}

}  // namespace vdcores
