// The compiler's passes, in the order in which they run.
#pragma once

#include <vector>

#include "graph/graph.h"
#include "isa/program.h"

namespace vdcores::compiler {

/// How an input reaches its task.
struct Route {
  int tensor = -1;
  Flow flow = Flow::kBulk;
  Link link = Link::kNone;
  int counter = -1;
};

struct PlannedTask {
  int node = 0;
  TaskSpec spec;
  int core = 0;
  std::vector<Route> routes;        // by input port
  std::vector<TaskOutput> outputs;  // by output port
  int signal = -1;
};

/// The work in progress. Tasks are in graph order, which every stream keeps: that is why nothing
/// can deadlock.
struct Plan {
  const Graph& graph;
  const Schedule& schedule;
  Program program;
  std::vector<PlannedTask> tasks;

  const std::vector<PortInfo>& ports_of(const PlannedTask& task) const {
    return graph.nodes()[task.node].ports;
  }
};

/// Cuts every operator into tasks.
void lower(Plan& plan);
/// Gives every task a core.
void place(Plan& plan);
/// Finds the writers of every input, and chooses its flow, its link and the tensor that carries it.
void link(Plan& plan);
/// Writes each core's streams.
void emit(Plan& plan);
/// Divides shared memory into rings, scratch and held ranges.
void allocate_shared(Program& program, const Schedule& schedule);
/// Gives tensors their places in the arenas.
void allocate_arenas(Program& program);

}  // namespace vdcores::compiler
