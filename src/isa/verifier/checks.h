#pragma once

#include "base/require.h"
#include "isa/order.h"

namespace vdcores::verifier {

/// Indices, bounds, alignment, sizes, and the order of loads.
void check_form(const Program& program);
/// Every read has one writer, and a link to it.
void check_dependencies(const Program& program);
/// Held memory and its barriers are not reused too early.
void check_held_memory(const Program& program);
/// The streams finish, and arena tensors that overlap in space do not in time.
void check_arenas(const Program& program);

/// `require`, with the task named in the message.
struct TaskCheck {
  const Program& program;
  TaskId task;

  template <class... Args>
  void operator()(bool condition, fmt::format_string<Args...> message, Args&&... args) const {
    if (condition) return;
    refuse("{} {}", program.describe(task.core, task.index),
           fmt::format(message, std::forward<Args>(args)...));
  }
};

/// Calls `visit(streams, task, check)` for every task, each core's in order.
template <class Visit>
void for_each_task(const Program& program, Visit visit) {
  for (int core = 0; core < std::ssize(program.cores); ++core) {
    const CoreStreams& streams = program.cores[core];
    for (int index = 0; index < std::ssize(streams.tasks); ++index)
      visit(streams, streams.tasks[index], TaskCheck{program, {core, index}});
  }
}

}  // namespace vdcores::verifier
