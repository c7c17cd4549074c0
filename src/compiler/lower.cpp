#include <utility>

#include "compiler/passes.h"

namespace vdcores::compiler {

void lower(Plan& plan) {
  constexpr int kScratchAlignment = 128;
  for (int index = 0; const Node& node : plan.graph.nodes()) {
    Schedule& schedule = plan.node_schedules.emplace_back(plan.schedule.of(node.name));
    if (schedule.sms.empty())
      for (int core = node.cores.begin; core < node.cores.end(); ++core) schedule.sms.push_back(core);
    TaskList tasks = node.lower(plan.program.machine, schedule);
    plan.program.nodes.push_back(
        {node.name, node.handler, round_up(tasks.scratch_bytes(), kScratchAlignment), tasks.bulk_slots()});
    for (TaskSpec& spec : tasks.take()) {
      for (Range& range : spec.ports) {
        if (range.chunk_rows == 0) range.chunk_rows = range.region.rows.size;
        if (range.chunk_cols == 0) range.chunk_cols = range.region.cols.size;
      }
      plan.tasks.push_back({.node = index, .spec = std::move(spec)});
    }
    ++index;
  }
}

}  // namespace vdcores::compiler
