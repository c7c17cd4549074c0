#include <algorithm>
#include <span>

#include "compiler/passes.h"

namespace vdcores::compiler {
namespace {

// Shares are spread over the whole machine, and equal splits land on the same cores. That is what
// lets a residual stay in shared memory from one operator to the next.
void place_operator(std::span<PlannedTask> tasks, int cores) {
  int64_t shares = 0;
  for (int index = 0; PlannedTask& task : tasks) {
    if (task.spec.share < 0) task.spec.share = index;
    shares = std::max<int64_t>(shares, task.spec.share + 1);
    ++index;
  }
  for (PlannedTask& task : tasks) task.core = static_cast<int>(int64_t{task.spec.share} * cores / shares);
}

}  // namespace

void place(Plan& plan) {
  for (auto first = plan.tasks.begin(); first != plan.tasks.end();) {
    const auto last =
        std::find_if(first, plan.tasks.end(), [&](const auto& task) { return task.node != first->node; });
    place_operator({first, last}, plan.program.machine.cores);
    first = last;
  }
}

}  // namespace vdcores::compiler
