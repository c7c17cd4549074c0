#pragma once

#include <vector>

#include "compiler/sources.h"

namespace vdcores::compiler {

/// Groups the tasks that consumers wait for together. A task signals one counter, so groups that
/// overlap are merged; those that do not, such as the row blocks of a large product, stay apart.
class CounterGroups {
 public:
  explicit CounterGroups(size_t tasks);

  void join(const Sources& sources);

  /// Makes a counter of each group, and has the group's last task on each core signal it. A route's
  /// `counter` holds any task of its group before, and the counter after.
  void assign(Plan& plan);

 private:
  int root_of(int task);

  std::vector<int> parents_;  // -1 for a task that nobody waits for
};

}  // namespace vdcores::compiler
