#include "compiler/compiler.h"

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
  if (!schedule.run_ahead) program.pacing = {0, schedule.pacing.urgent_in_flight, 0};

  compiler::lower(plan);
  compiler::place(plan);
  compiler::link(plan);
  compiler::emit(plan);
  compiler::allocate_shared(program, schedule);
  compiler::allocate_arenas(program);
  return std::move(program);
}

}  // namespace vdcores
