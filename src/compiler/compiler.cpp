#include "compiler/compiler.h"

#include <algorithm>
#include <utility>

#include "compiler/passes.h"

namespace vdcores {

Program compile(const Graph& graph) {
  const Schedule& schedule = graph.schedule();
  compiler::Plan plan{.graph = graph, .schedule = schedule};
  Program& program = plan.program;
  program.machine = graph.machine();
  program.tensors = graph.externals();
  program.carried = graph.carried();
  program.pacing = schedule.pacing;

  compiler::lower(plan);
  if (std::ranges::none_of(plan.node_schedules, &Schedule::run_ahead)) program.pacing.ahead_in_flight = 0;
  compiler::place(plan);
  compiler::link(plan);
  compiler::emit(plan);
  compiler::pair_loads(plan);
  compiler::check_working_sets(program);
  compiler::allocate_shared(program, schedule);
  compiler::allocate_arenas(program);
  return std::move(program);
}

}  // namespace vdcores
