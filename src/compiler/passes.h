// The compiler's passes, in the order in which they run.
#pragma once

#include <optional>
#include <utility>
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
  std::optional<Region> copied;  // what the memory core copies out of a local tensor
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
  std::vector<Schedule> node_schedules;
  std::vector<PlannedTask> tasks;

  const std::vector<PortInfo>& ports_of(const PlannedTask& task) const {
    return graph.nodes()[task.node].ports;
  }
  const Schedule& schedule_of(const PlannedTask& task) const { return node_schedules[task.node]; }

  bool allows_fusion(const PlannedTask& task) const {
    const LinkChoice link = schedule_of(task).link;
    return schedule.local_links && (link == LinkChoice::kAuto || link == LinkChoice::kLocal);
  }
  bool seeks_fusion(const PlannedTask& task) const {
    return allows_fusion(task) && (!graph.is_tuned() || schedule_of(task).link == LinkChoice::kLocal);
  }
  /// Whether a range is a fixed part of a value that lives within the run.
  bool can_be_local(const Range& range) const {
    return range.value >= 0 && !range.gather && graph.values()[range.value].external < 0;
  }

  /// The tensor behind a task's `LocalTable`, once it is linked; or -1.
  int local_table_of(const PlannedTask& task) const {
    for (size_t port = 0; port < task.routes.size(); ++port)
      if (ports_of(task)[port].is_local_table) return task.routes[port].tensor;
    return -1;
  }

  int add_tensor(Tensor tensor) {
    program.tensors.push_back(std::move(tensor));
    return static_cast<int>(program.tensors.size()) - 1;
  }
};

/// Cuts every operator into tasks.
void lower(Plan& plan);
/// Gives every task a core.
void place(Plan& plan);
/// Finds the writers of every input, and chooses its flow, its link and the tensor that carries it.
void link(Plan& plan);
/// Writes each core's streams, and uses up the planned tasks.
void emit(Plan& plan);
/// Lets neighbouring cores share the loads that they have in common.
void pair_loads(Plan& plan);
/// Refuses a task that no division of shared memory could serve.
void check_working_sets(const Program& program);
/// Divides shared memory into rings, scratch and held ranges.
void allocate_shared(Program& program, const Schedule& schedule);
/// Gives tensors their places in the arenas.
void allocate_arenas(Program& program);

}  // namespace vdcores::compiler
