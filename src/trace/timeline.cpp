#include "trace/timeline.h"

#include <algorithm>
#include <tuple>

#include "base/require.h"
#include "isa/listing.h"
#include "runtime/backend.h"
#include "trace/traffic.h"

namespace vdcores {
namespace {

/// One core's streams beside their stamps.
struct StampedCore {
  const CoreStreams& streams;
  const LoadStamp* loads;

  const LoadStamp& stamp_of(const TaskInput& input) const {
    return loads[(input.flow == Flow::kSmall ? streams.flow(Flow::kBulk).size() : 0) + input.load];
  }

  /// A stamp tells only on which kind of port a task waited. Of those, the input to blame is the one
  /// that came last, a linked one before any other.
  template <class IsOfKind>
  int cause_of(const Task& task, IsOfKind is_of_kind) const {
    Link cause = Link::kNone;
    std::tuple<bool, bool, uint64_t> latest;
    for (const TaskInput& input : task.inputs) {
      const Load* load = streams.load_of(input);
      if (load == nullptr) continue;
      const std::tuple rank{is_of_kind(input), load->link != Link::kNone, stamp_of(input).issued};
      if (rank >= latest) latest = rank, cause = load->link;
    }
    return static_cast<int>(cause);
  }

  Timeline::Stalls stalls_of(const Task& task, const TaskStamp& stamp) const {
    Timeline::Stalls stalls{};
    stalls[cause_of(task, [](const TaskInput& input) { return input.kind == PortKind::kHeld; })] +=
        stamp.held_wait;
    for (const Flow flow : {Flow::kBulk, Flow::kSmall}) {
      const auto is_stream = [&](const TaskInput& input) {
        return input.kind == PortKind::kStream && input.flow == flow;
      };
      stalls[cause_of(task, is_stream)] += stamp.chunk_wait[static_cast<int>(flow)];
    }
    return stalls;
  }
};

void check_sizes(const Program& program, const Trace& trace) {
  size_t tasks = 0, loads = 0;
  for (const CoreStreams& streams : program.cores) {
    tasks += streams.tasks.size();
    for (const std::vector<Load>& flow : streams.flows) loads += flow.size();
  }
  require(trace.tasks.size() == tasks && trace.loads.size() == loads,
          "the trace has {} tasks and {} loads, but its program has {} and {}", trace.tasks.size(),
          trace.loads.size(), tasks, loads);
}

uint64_t first_stamp(const Trace& trace) {
  uint64_t first = UINT64_MAX;
  for (const TaskStamp& stamp : trace.tasks) first = std::min(first, stamp.begin);
  for (const LoadStamp& stamp : trace.loads)
    if (stamp.issued != 0) first = std::min(first, stamp.reached);
  return first;
}

}  // namespace

void Timeline::add_operators(const Program& program) {
  for (const NodeInfo& node : program.nodes) {
    const std::string name = trace::family_of(node.name);
    auto family = std::ranges::find(families_, name);
    if (family == families_.end()) family = families_.insert(family, name);
    operators_.push_back(
        {trace::shown(node.name), trace::shown(node.handler), static_cast<int>(family - families_.begin())});
  }
}

void Timeline::add(const Program& program, std::span<const int32_t> table, const Trace& trace) {
  check_sizes(program, trace);
  const int first_op = static_cast<int>(operators_.size());
  add_operators(program);
  cores_ = std::max(cores_, static_cast<int>(program.cores.size()));
  const auto time_of = [origin = first_stamp(trace) - duration_](uint64_t stamp) {
    return static_cast<int64_t>(stamp - origin);
  };

  const TaskStamp* task_stamp = trace.tasks.data();
  const LoadStamp* load_stamps = trace.loads.data();
  for (int core = 0; core < std::ssize(program.cores); ++core) {
    const StampedCore stamped{program.cores[core], load_stamps};
    for (std::array<int, kFlows> taken{}; const Task& task : stamped.streams.tasks) {
      TaskEvent event{core, first_op + task.node, time_of(task_stamp->begin), time_of(task_stamp->end),
                      stamped.stalls_of(task, *task_stamp)};
      trace::each_new_load(stamped.streams, task, taken, [&](const TaskInput& input, const Load& load) {
        const int64_t bytes = trace::bytes_read(program, load, table);
        event.bytes += bytes;
        // An empty list leaves no stamps, and the warps that share a load may leave theirs out of order.
        const auto [reached, ready, issued] = stamped.stamp_of(input);
        if (issued == 0) return;
        loads_.push_back({core, event.op, input.flow, trace::shown(describe(program, load)),
                          time_of(std::min({reached, ready, issued})), time_of(std::min(ready, issued)),
                          time_of(issued), bytes});
      });
      duration_ = std::max(duration_, event.end);
      tasks_.push_back(event);
      ++task_stamp;
    }
    for (const std::vector<Load>& flow : stamped.streams.flows) load_stamps += flow.size();
  }
}

}  // namespace vdcores
