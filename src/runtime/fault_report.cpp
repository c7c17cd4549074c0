#include "runtime/fault_report.h"

#include <fmt/format.h>

namespace vdcores {
namespace {

const char* object_of(WaitCause cause) {
  switch (cause) {
    case WaitCause::kPolledData: return "polled data";
    case WaitCause::kCounter: return "the writers' counter";
    case WaitCause::kEarlierTask: return "an earlier task";
    case WaitCause::kSlot: return "a free slot";
    case WaitCause::kPartner: return "a free slot of its partner";
    default: return "the end of a task";
  }
}

}  // namespace

FaultReporter::FaultReporter(const Program& program) : nodes_(program.nodes) {
  for (const Tensor& tensor : program.tensors) tensors_.push_back(tensor.name);
  for (const CoreStreams& streams : program.cores) {
    CoreLabels& labels = cores_.emplace_back();
    for (int flow = 0; flow < kFlows; ++flow) labels.loads[flow].resize(streams.flows[flow].size());
    for (const Task& task : streams.tasks) labels.nodes.push_back(task.node);
    for (int task = static_cast<int>(streams.tasks.size()) - 1; task >= 0; --task)
      for (const TaskInput& input : streams.tasks[task].inputs)
        if (const Load* load = streams.load_of(input))
          labels.loads[static_cast<int>(input.flow)][input.load] = {task, load->tensor};
  }
}

std::string FaultReporter::explain(const Fault& fault) const {
  const CoreLabels& core = cores_.at(fault.core);
  std::string who = "its compute core", what = object_of(fault.cause);
  int task = static_cast<int>(fault.index);
  if (fault.flow >= 0) {
    const LoadLabel& load = core.loads.at(fault.flow).at(fault.index);
    who = static_cast<Flow>(fault.flow) == Flow::kBulk ? "its bulk flow" : "its small flow";
    what += fmt::format(" to load '{}'", tensors_[load.tensor]);
    task = load.task;
  }
  const NodeInfo& node = nodes_[core.nodes.at(task)];
  return fmt::format("core {} passed its deadline: {} waited for {}, in task {} ({} '{}')", fault.core, who,
                     what, task, node.handler, node.name);
}

}  // namespace vdcores
