#include "compiler/counters.h"

#include <set>
#include <utility>

namespace vdcores::compiler {

CounterGroups::CounterGroups(size_t tasks) : parents_(tasks, -1) {}

int CounterGroups::root_of(int task) {
  if (parents_[task] < 0) parents_[task] = task;
  while (parents_[task] != task) task = parents_[task] = parents_[parents_[task]];
  return task;
}

void CounterGroups::join(const Sources& sources) {
  const int root = root_of(sources.front()->task);
  for (const Source* source : sources) parents_[root_of(source->task)] = root;
}

void CounterGroups::assign(Plan& plan) {
  std::vector<int>& counters = plan.program.counters;
  std::vector<int> counter_of(parents_.size(), -1);
  const int tasks = static_cast<int>(parents_.size());
  for (int task = 0; task < tasks; ++task) {
    if (parents_[task] < 0 || counter_of[root_of(task)] >= 0) continue;
    counter_of[root_of(task)] = static_cast<int>(counters.size());
    counters.push_back(0);
  }
  std::set<std::pair<int, int>> signalled;  // counter and core
  for (int index = tasks - 1; index >= 0; --index) {
    PlannedTask& task = plan.tasks[index];
    for (Route& route : task.routes)
      if (route.link == Link::kCounter) route.counter = counter_of[root_of(route.counter)];
    if (parents_[index] < 0) continue;
    const int counter = counter_of[root_of(index)];
    if (!signalled.emplace(counter, task.core).second) continue;
    task.signal = counter;
    ++counters[counter];
  }
}

}  // namespace vdcores::compiler
