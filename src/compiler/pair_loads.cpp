#include "compiler/passes.h"

namespace vdcores::compiler {
namespace {

void pair_tasks(Plan& plan, int core, const Task& task, const Task& partner) {
  Program& program = plan.program;
  for (size_t port = 0; port < task.inputs.size(); ++port) {
    const TaskInput &input = task.inputs[port], &other = partner.inputs[port];
    if (!plan.graph.nodes()[task.node].ports[port].may_be_paired || input.load < 0 || other.load < 0 ||
        input.flow != Flow::kSmall || other.flow != Flow::kSmall)
      continue;
    Load &load = program.cores[core].flow(Flow::kSmall)[input.load],
         &twin = program.cores[core + 1].flow(Flow::kSmall)[other.load];
    load.is_paired = twin.is_paired = program.can_pair(load, twin);
  }
}

}  // namespace

// The nth task of an operator on one core goes with the nth on the other, so neither waits for a later task.
void pair_loads(Plan& plan) {
  const Program& program = plan.program;
  if (!program.machine.pairs_cores()) return;
  for (int core = 0; core < program.machine.cores; core += 2) {
    const std::vector<Task>&tasks = program.cores[core].tasks, &partners = program.cores[core + 1].tasks;
    for (auto task = tasks.begin(), partner = partners.begin();
         task != tasks.end() && partner != partners.end();) {
      const int node = lesser(task->node, partner->node);
      if (task->node == partner->node && plan.node_schedules[node].pair_loads)
        pair_tasks(plan, core, *task, *partner);
      if (task->node == node) ++task;
      if (partner->node == node) ++partner;
    }
  }
}

}  // namespace vdcores::compiler
