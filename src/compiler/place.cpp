#include <algorithm>
#include <map>
#include <span>

#include "compiler/passes.h"

namespace vdcores::compiler {
namespace {

constexpr int kNowhere = -1;

/// The core of each share of one operator.
using Placement = std::map<int, int>;

class Placer {
 public:
  explicit Placer(Plan& plan) : plan_(plan), written_(plan.graph.values().size()) {}

  void place_operator(std::span<PlannedTask> tasks) {
    const Schedule& schedule = plan_.schedule_of(tasks.front());
    for (int index = 0; PlannedTask& task : tasks) {
      if (task.spec.share < 0) task.spec.share = index;
      ++index;
    }
    Placement placement = spread(tasks, schedule);
    if (plan_.seeks_fusion(tasks.front())) follow_producers(tasks, schedule, placement);
    for (PlannedTask& task : tasks) {
      task.core = task.spec.core.value_or(placement[task.spec.share]);
      require(task.core >= 0 && task.core < plan_.program.machine.cores,
              "{} places a task on core {}, but {} has {} cores", plan_.program.nodes[task.node].name,
              task.core, plan_.program.machine.name, plan_.program.machine.cores);
      record_outputs(task);
    }
  }

 private:
  struct Written {
    Region region;
    int core = 0;
    int node = 0;
  };

  // Shares are spread over all of the operator's cores, and equal splits land on the same ones. That
  // is what lets a residual stay in shared memory from one operator to the next.
  Placement spread(std::span<const PlannedTask> tasks, const Schedule& schedule) const {
    Placement placement;
    for (const PlannedTask& task : tasks) placement[task.spec.share] = 0;
    const int64_t shares = placement.rbegin()->first + 1, cores = schedule.cores_on(plan_.program.machine);
    for (auto& [share, core] : placement) {
      core = static_cast<int>(share * cores / shares);
      if (!schedule.sms.empty()) core = schedule.sms[core];
    }
    return placement;
  }

  // Moves shares to the cores that wrote one of their inputs, the newest for which that pays. It does
  // not if some core then has more to do, unless the schedule asks for it.
  void follow_producers(std::span<const PlannedTask> tasks, const Schedule& schedule,
                        Placement& placement) const {
    for (const size_t port : newest_inputs_first(tasks.front())) {
      Placement moved = placement;
      bool follows = false;
      for (const auto& [share, home] : homes_of(tasks, port)) {
        if (home == kNowhere || !(schedule.sms.empty() || std::ranges::count(schedule.sms, home) > 0))
          continue;
        moved[share] = home;
        follows = true;
      }
      if (follows &&
          (schedule.link == LinkChoice::kLocal || busiest(tasks, moved) <= busiest(tasks, placement))) {
        placement = std::move(moved);
        return;
      }
    }
  }

  std::vector<size_t> newest_inputs_first(const PlannedTask& task) const {
    const auto writes = [&](size_t port) -> const auto& { return written_[task.spec.ports[port].value]; };
    std::vector<size_t> ports;
    for (size_t port = 0; port < task.spec.ports.size(); ++port)
      if (!plan_.ports_of(task)[port].is_output && plan_.can_be_local(task.spec.ports[port]) &&
          !writes(port).empty())
        ports.push_back(port);
    std::ranges::sort(ports, {}, [&](size_t port) { return std::pair{-writes(port).back().node, port}; });
    return ports;
  }

  /// For each share, the one core that wrote all that it reads through `port`.
  Placement homes_of(std::span<const PlannedTask> tasks, size_t port) const {
    Placement homes;
    for (const PlannedTask& task : tasks) {
      const Range& range = task.spec.ports[port];
      if (!plan_.can_be_local(range)) continue;
      for (const Written& written : written_[range.value]) {
        if (written.region.overlap(range.region) == 0) continue;
        int& home = homes.try_emplace(task.spec.share, written.core).first->second;
        if (home != written.core) home = kNowhere;
        if (home == kNowhere) break;
      }
    }
    return homes;
  }

  int busiest(std::span<const PlannedTask> tasks, const Placement& placement) const {
    std::vector<int> counts(plan_.program.machine.cores);
    for (const PlannedTask& task : tasks) ++counts[placement.at(task.spec.share)];
    return std::ranges::max(counts);
  }

  void record_outputs(const PlannedTask& task) {
    for (size_t port = 0; port < task.spec.ports.size(); ++port)
      if (const Range& range = task.spec.ports[port];
          plan_.ports_of(task)[port].is_output && range.value >= 0)
        written_[range.value].push_back({range.region, task.core, task.node});
  }

  Plan& plan_;
  std::vector<std::vector<Written>> written_;  // by value
};

}  // namespace

void place(Plan& plan) {
  Placer placer(plan);
  for (auto first = plan.tasks.begin(); first != plan.tasks.end();) {
    const auto last =
        std::find_if(first, plan.tasks.end(), [&](const auto& task) { return task.node != first->node; });
    placer.place_operator({first, last});
    first = last;
  }
}

}  // namespace vdcores::compiler
