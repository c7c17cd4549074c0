#include <algorithm>
#include <set>
#include <tuple>

#include "isa/verifier/checks.h"

namespace vdcores::verifier {
namespace {

Region whole(const Tensor& tensor) { return {{0, tensor.layout.rows}, {0, tensor.layout.cols}}; }

bool covers(const std::vector<Write>& writes, const Region& region) {
  int64_t area = 0;
  for (const Write& write : writes) area += write.region.overlap(region);
  return area >= region.area();
}

void check_single_writers(const Program& program, const Tensor& tensor, std::vector<Write> writes) {
  // A sweep along the rows, then the columns, meets few candidates for each write.
  std::ranges::sort(writes, {}, &Write::region);
  for (auto write = writes.begin(); write != writes.end(); ++write) {
    for (auto other = write + 1; other != writes.end(); ++other) {
      if (other->region.rows.begin >= write->region.rows.end()) break;
      if (other->region.rows == write->region.rows && other->region.cols.begin >= write->region.cols.end()) {
        const auto is_beside = [&](const Write& later) { return later.region.rows == write->region.rows; };
        other = std::partition_point(other, writes.end(), is_beside) - 1;
        continue;
      }
      if (write->region.overlap(other->region) == 0 || (write->scattered && other->scattered)) continue;
      refuse("'{}' has two writers: {} and {}", tensor.name,
             program.describe(write->task.core, write->task.index),
             program.describe(other->task.core, other->task.index));
    }
  }
}

class DependencyCheck {
 public:
  explicit DependencyCheck(const Program& program)
      : program_(program),
        writes_(writes_by_tensor(program)),
        signals_(program.counters.size(), std::vector<int>(program.cores.size(), -1)),
        checked_(writes_.size()) {
    std::vector<int> arrivals(program.counters.size());
    for_each_task(program, [&](const CoreStreams&, const Task& task, const TaskCheck& check) {
      if (task.signal < 0) return;
      ++arrivals[task.signal];
      signals_[task.signal][check.task.core] = check.task.index;
    });
    for (size_t counter = 0; counter < arrivals.size(); ++counter)
      require(arrivals[counter] == program.counters[counter] && arrivals[counter] <= UINT16_MAX,
              "counter {} expects {} signals and gets {}", counter, program.counters[counter],
              arrivals[counter]);
  }

  void run() {
    for (size_t id = 0; id < writes_.size(); ++id) {
      const Tensor& tensor = program_.tensors[id];
      check_single_writers(program_, tensor, writes_[id]);
      // Each run poisons for the next only what it writes, and polls read whole units.
      require(tensor.storage != Storage::kPolled ||
                  (covers(writes_[id], whole(tensor)) &&
                   tensor.layout.bytes() == whole(tensor).area() * size_of(tensor.layout.dtype)),
              "the polled '{}' is not written in full", tensor.name);
    }
    for_each_task(program_, [&](const CoreStreams& streams, const Task& task, const TaskCheck& check) {
      for (const TaskInput& input : task.inputs) {
        const Load* load = streams.load_of(input);
        if (load != nullptr) check_load(*load, check);
        if (load != nullptr && load->table >= 0)
          check_local(load->table, whole(program_.tensors[load->table]), load->after, check);
        if (input.local >= 0)
          check_local(input.local, whole(program_.tensors[input.local]), check.task.index, check);
      }
    });
  }

 private:
  void check_local(int id, const Region& region, int finished_tasks, const TaskCheck& check) const {
    const Tensor& tensor = program_.tensors[id];
    const auto is_earlier_here = [&](const Write& write) {
      return write.task.core == check.task.core && write.task.index < finished_tasks;
    };
    check(covers(writes_[id], region) && std::ranges::all_of(writes_[id], is_earlier_here),
          "reads the local '{}' without waiting for earlier tasks of its core to write it", tensor.name);
  }

  void check_load(const Load& load, const TaskCheck& check) {
    if (load.link == Link::kLocal) return check_local(load.tensor, load.region, load.after, check);
    if (load.gather && load.gather->computed_at >= 0) check_computed_indices(load, check);
    const Tensor& tensor = program_.tensors[load.tensor];
    const Region region = load.gather ? whole(tensor) : load.region;
    const std::vector<Write>& writes = writes_[load.tensor];
    if (!writes.empty() && !checked_[load.tensor].emplace(region, load.link, load.counter).second) return;

    check(tensor.is_external() || covers(writes, region), "reads a part of '{}' that has no writer",
          tensor.name);
    check((load.link == Link::kPolled) == (tensor.storage == Storage::kPolled),
          "and the storage of '{}' disagree on polling", tensor.name);
    if (load.link == Link::kPolled || (load.link == Link::kNone && tensor.storage == Storage::kState)) return;
    // An operator may go on from the state that another has left, and replace it in place.
    const auto is_own_update = [&](const Write& write) {
      return tensor.storage == Storage::kState && write.scattered &&
             node_of(write.task) == node_of(check.task);
    };
    for (const Write& write : writes)
      if (write.region.overlap(region) > 0 && !waits_for(load, write.task) && !is_own_update(write))
        check(false, "reads '{}' without waiting for its writer, {}", tensor.name,
              program_.describe(write.task.core, write.task.index));
  }

  // A flow looks indices up with plain reads. Only the acquire of the load's own counter makes another SM's
  // writes visible to them: that an earlier task or load has waited for the writer is not enough.
  void check_computed_indices(const Load& load, const TaskCheck& check) const {
    const std::string& name = program_.tensors[load.tensor].name;
    const Region indices{{0, 1}, {load.gather->computed_at, load.region.rows.size}};
    check(program_.carried >= 0 && !load.is_listed() && covers(writes_[program_.carried], indices),
          "gathers '{}' through indices that have no writer", name);
    for (const Write& write : writes_[program_.carried])
      if (write.region.overlap(indices) > 0 && !waits_for(load, write.task))
        check(false, "gathers '{}' without waiting for the writer of its indices, {}", name,
              program_.describe(write.task.core, write.task.index));
  }

  int node_of(TaskId task) const { return program_.cores[task.core].tasks[task.index].node; }

  // A signal also stands for the earlier tasks of its core.
  bool waits_for(const Load& load, TaskId writer) const {
    return load.link == Link::kCounter && signals_[load.counter][writer.core] >= writer.index;
  }

  const Program& program_;
  std::vector<std::vector<Write>> writes_;
  std::vector<std::vector<int>> signals_;  // by counter: each core's last task that signals it, or -1
  std::vector<std::set<std::tuple<Region, Link, int>>> checked_;  // by tensor
};

}  // namespace

void check_dependencies(const Program& program) { DependencyCheck(program).run(); }

}  // namespace vdcores::verifier
