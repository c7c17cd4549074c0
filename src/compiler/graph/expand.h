// Turns the nodes of a graph into operators that are cut into tasks, which `compile` makes a program of.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "compiler/graph/step_format.h"
#include "graph/graph.h"
#include "graph/ir.h"

namespace vdcores {

/// A graph of tasks while it is being built, and the places in its step table.
struct Expansion {
  Expansion(const Machine& machine, const Schedule& schedule, StepShape steps)
      : tasks(machine, schedule), shape(steps) {}

  /// Names the state that holds indices on the device. Those that a run computes go from `first_free` on.
  void carry_indices_in(const std::string& name, const Layout& layout, int first_free);

  Graph tasks;
  StepShape shape;
  StepFormat format;
  Value carried;
  int next_carried = 0;
  Value expert_tally;  // optional state, with a row for each `ir::Experts`; see `ExpertOperands::tally`
  int next_tally = 0;
  int side_work = 0;  // how many of the latest operators fill the wait of the next `ir::Experts`
  std::map<ir::Id, int> first_index;  // of each `ir::Indices`, in the step table
};

/// Runs the passes that depend on the rows and the machine, and expands every node. The graph's inputs become
/// the first arguments. Returns the value of each output. `lora_tiles` is the size of the adapters' pools.
std::vector<Value> expand(ir::Graph graph, Expansion& to, int lora_tiles = 0);

/// Makes the next arguments of `outputs`, whose values `expand` returned.
void export_outputs(Graph& tasks, std::span<const ir::Output> outputs, std::span<const Value> values);

/// The results of one node. An input that is absent is none, and one of `ir::Indices` has only a shape.
std::vector<Value> expand_node(Expansion& to, const ir::Graph& graph, const ir::Node& node,
                               std::span<const Value> inputs);

/// What expanding a node on its own shows. An operator's own checks are thus the graph's checks too.
struct Trial {
  Trial(const ir::Graph& graph, const ir::Node& node, const Machine& machine, const Schedule& schedule,
        StepShape shape);

  int rows = 0, cols = 0;
  std::vector<bool> needs_copy;  // for each input: it lies in a type or layout that the operator cannot read
};

}  // namespace vdcores
