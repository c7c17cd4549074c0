// Places tasks by hand. Experimental, as the handler and task interfaces are.
#pragma once

#include <string>

#include "graph/graph.h"

namespace vdcores {

/// Adds single tasks to a graph, each on a core of the caller's choice. A core runs its tasks in the
/// order added, and a task comes after those that it reads from. The compiler still derives loads,
/// stores and links, and the verifier checks the result like any other.
class TaskBuilder {
 public:
  TaskBuilder(Graph& graph, int core) : graph_(graph), core_(core) {}

  /// Gives the tasks added next this much scratch.
  void need_scratch(int bytes) { scratch_bytes_ = bytes; }

  /// `ports` has a range for each port of the handler, inputs first.
  template <class Handler, class... Ranges>
  void add(const std::string& name, const typename Handler::Args& args, const Ranges&... ports) {
    graph_.add<Handler>(name, [=, core = core_, scratch_bytes = scratch_bytes_](Tasks<Handler>& tasks) {
      tasks.pin_to(core);
      tasks.need_scratch(scratch_bytes);
      tasks.add(args, ports...);
    });
  }

 private:
  Graph& graph_;
  int core_;
  int scratch_bytes_ = 0;
};

}  // namespace vdcores
