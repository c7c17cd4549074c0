#include <algorithm>
#include <set>

#include "api/recording.h"
#include "api/tensors.h"
#include "ops/copy.h"

namespace vdcores::graph {
namespace {

bool is_external(const Entry& entry) { return entry.kind == Kind::kInput || entry.kind == Kind::kConstant; }

Internal declare_constant(vdcores::Graph& graph, const Entry& entry) {
  return entry.constant.form == Form::kPaged ? graph.state(entry.name, entry.layout)
                                             : graph.constant(entry.name, entry.layout);
}

/// Stands for an operand in a trial.
Internal stand_in(vdcores::Graph& graph, const Entry& entry) {
  return is_external(entry) ? declare_constant(graph, entry)
                            : graph.result(entry.name, entry.layout.rows, entry.layout.cols);
}

/// Calls `visit(port, range)` for every input of every task.
template <class Visit>
void each_read(const vdcores::Graph& graph, Visit visit) {
  for (const Node& node : graph.nodes())
    for (const TaskSpec& task : node.lower(graph.machine(), graph.schedule()).take())
      for (size_t port = 0; port < task.ports.size(); ++port)
        if (!node.ports[port].is_output && task.ports[port].value >= 0)
          visit(node.ports[port], task.ports[port]);
}

class Replay {
 public:
  Replay(const Recording& recording, Expansion empty)
      : recording_(recording),
        empty_(empty),
        expansion_(std::move(empty)),
        values_(recording.entries.size()),
        copies_(values_) {}

  Expansion run() && {
    vdcores::Graph& graph = expansion_.graph;
    expansion_.table.reserve(recording_.indices);
    if (recording_.indices > 0)
      graph.carry_indices_in(graph.state(kCarriedIndices, {DType::kI32, 1, recording_.indices}));
    const std::vector<Internal> arguments = declare_arguments();
    for (size_t id = 0; id < values_.size(); ++id) {
      const Entry& entry = recording_.entries[id];
      if (entry.kind == Kind::kConstant) values_[id] = declare_constant(graph, entry);
      if (entry.kind == Kind::kIndices) values_[id] = stand_in(graph, entry);
      if (entry.kind == Kind::kComputed)
        values_[id] = entry.expand(expansion_, entry.name, operands_of(entry));
    }
    export_outputs(arguments);
    return std::move(expansion_);
  }

 private:
  std::vector<Internal> declare_arguments() {
    std::vector<Internal> declared;
    for (const Argument& argument : recording_.arguments) {
      Layout layout = argument.layout;
      if (!expansion_.variant.strides.empty()) layout.stride = expansion_.variant.strides[declared.size()];
      declared.push_back(expansion_.graph.argument(argument.name, layout));
      if (!argument.is_output) values_[argument.entry] = declared.back();
    }
    return declared;
  }

  // A task has a store for each form in which its result is read, and for each output. Where those are too
  // many, the outputs are made of copies.
  void export_outputs(const std::vector<Internal>& arguments) {
    vdcores::Graph& graph = expansion_.graph;
    std::map<int, std::set<std::pair<DType, int>>> forms;  // by value
    each_read(graph, [&](const PortInfo& port, const Range& range) {
      forms[range.value].emplace(port.dtype, range.group);
    });
    for (size_t index = 0; index < arguments.size(); ++index) {
      const Argument& output = recording_.arguments[index];
      if (!output.is_output) continue;
      Internal value = computed(output.entry);
      const auto outputs = std::ranges::count_if(recording_.arguments, [&](const Argument& other) {
        return other.is_output && other.entry == output.entry;
      });
      if (outputs + std::ssize(forms[value.id]) > kMaxStores && output.layout.dtype != DType::kI32)
        value = copy(graph, output.name + ".copy", value, output.layout.dtype, value.rows);
      graph.export_to(value, arguments[index]);
    }
  }

  std::vector<Internal> operands_of(const Entry& entry) {
    const std::vector<bool> needs_copy = try_out(recording_, entry, empty_).second;
    std::vector<Internal> operands;
    for (const int id : entry.operands)
      operands.push_back(id < 0 ? Internal{} : needs_copy[operands.size()] ? computed(id) : values_[id]);
    return operands;
  }

  /// The value itself, or its one copy if it is external.
  Internal computed(int id) {
    const Entry& entry = recording_.entries[id];
    if (!is_external(entry)) return values_[id];
    if (!copies_[id])
      copies_[id] =
          copy(expansion_.graph, entry.name + ".copy", values_[id], entry.layout.dtype, entry.layout.rows);
    return copies_[id];
  }

  const Recording& recording_;
  const Expansion empty_;
  Expansion expansion_;
  std::vector<Internal> values_, copies_;  // by entry
};

}  // namespace

const AttentionPlan& Expansion::plan_for(const AttentionShape& shape, int rows) {
  return plans
      .try_emplace({shape.heads, shape.kv_heads, shape.dim, shape.window}, shape, variant.mode, rows,
                   variant.splits, graph.machine().cores, table)
      .first->second;
}

std::pair<Internal, std::vector<bool>> try_out(const Recording& recording, const Entry& entry,
                                               Expansion trial) {
  std::vector<Internal> operands;
  operands.reserve(entry.operands.size());
  for (const int id : entry.operands)
    operands.push_back(id < 0 ? Internal{} : stand_in(trial.graph, recording.entries[id]));
  const Internal result = entry.expand(trial, entry.name, operands);
  require(result.id >= 0 && std::ranges::count(operands, result.id, &Internal::id) == 0,
          "{}: an operator must return a value that it writes", entry.name);
  check_size(entry.name, result.rows, result.cols);

  std::vector<bool> needs_copy(operands.size());
  each_read(trial.graph, [&](const PortInfo& port, const Range& range) {
    const auto position = std::ranges::find(operands, range.value, &Internal::id) - operands.begin();
    if (position == std::ssize(operands)) return;
    const Entry& operand = recording.entries[entry.operands[position]];
    const Layout& layout = operand.layout;
    require(operand.kind != Kind::kIndices && (layout.dtype == DType::kI32) == (port.dtype == DType::kI32),
            "{}: cannot read '{}', which is {}, as {}", entry.name, operand.name, name_of(layout.dtype),
            name_of(port.dtype));
    const bool picks_rows = range.gather && !range.gather->whole_groups && range.group == 1;
    if (!is_external(operand) || (layout.dtype == port.dtype && (layout.group == range.group || picks_rows)))
      return;
    require(operand.constant.form == Form::kPlain,
            "{}: '{}' is packed or paged, and a plain tensor is needed", entry.name, operand.name);
    needs_copy[position] = true;
  });
  return {result, needs_copy};
}

Expansion replay(const Recording& recording, const Machine& machine, const Schedule& schedule,
                 const Variant& variant) {
  return Replay(recording, {vdcores::Graph(machine, schedule), variant}).run();
}

}  // namespace vdcores::graph
