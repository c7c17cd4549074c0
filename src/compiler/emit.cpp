#include <map>
#include <utility>

#include "compiler/passes.h"

namespace vdcores::compiler {
namespace {

/// One core's streams as they grow.
class CoreEmitter {
 public:
  CoreEmitter(const Plan& plan, CoreStreams& streams) : plan_(plan), streams_(streams) {}

  void add(PlannedTask planned) {
    const std::vector<Node>& nodes = plan_.graph.nodes();
    if (streams_.tasks.empty() || nodes[streams_.tasks.back().node].phase != nodes[planned.node].phase)
      begin_phase();
    continues_operator_ = !streams_.tasks.empty() && streams_.tasks.back().node == planned.node;
    Task task{.node = planned.node,
              .args = planned.spec.args,
              .inputs = std::vector<TaskInput>(planned.routes.size()),
              .outputs = std::move(planned.outputs),
              .signal = planned.signal};
    // A handler starts once its held ranges have landed, so no stream may stand in their way.
    for (const PortKind kind : {PortKind::kRecords, PortKind::kHeld, PortKind::kStream})
      for (size_t port = 0; port < task.inputs.size(); ++port)
        if (plan_.ports_of(planned)[port].kind == kind) task.inputs[port] = connect(planned, kind, port);
    mark_urgency(task);
    for (const TaskOutput& output : task.outputs)
      for (const Store& store : output.stores)
        if (plan_.program.tensors[store.tensor].storage == Storage::kLocal)
          complete_after_[store.tensor] = static_cast<int>(streams_.tasks.size()) + 1;
    streams_.tasks.push_back(std::move(task));
  }

 private:
  void begin_phase() {
    first_task_ = static_cast<int>(streams_.tasks.size());
    first_bulk_load_ = static_cast<int>(streams_.flow(Flow::kBulk).size());
    urgent_at_ = -1;
  }

  TaskInput connect(const PlannedTask& task, PortKind kind, size_t port) {
    const Range& range = task.spec.ports[port];
    const Route& route = task.routes[port];
    TaskInput input{.kind = kind,
                    .flow = route.flow,
                    .records = range.records,
                    .comes_later = plan_.ports_of(task)[port].comes_later};
    if (route.link == Link::kLocal && !route.copied) input.local = route.tensor;
    if (route.tensor < 0 || input.local >= 0) return input;

    const bool held = kind == PortKind::kHeld;
    const int table = range.gather && range.gather->in_local_table ? plan_.local_table_of(task) : -1;
    const Load load{.tensor = route.tensor,
                    .region = route.copied.value_or(range.region),
                    .gather = range.gather,
                    .table = table,
                    .link = route.link,
                    .counter = route.counter,
                    .after = greater(earliest_start(route, plan_.schedule_of(task)),
                                     table >= 0 ? complete_after_.at(table) : 0),
                    .chunk_rows = range.chunk_rows,
                    .chunk_cols = range.chunk_cols,
                    .held_offset = held ? 0 : -1};
    if (held && is_held_already(load, port)) return streams_.tasks.back().inputs[port];
    input.load = static_cast<int>(streams_.flow(route.flow).size());
    streams_.flow(route.flow).push_back(load);
    return input;
  }

  int earliest_start(const Route& route, const Schedule& schedule) const {
    // Polls compete with the weights, and seldom succeed before this core has done its own share.
    const bool waits = route.link == Link::kPolled ? !schedule.poll_early : !schedule.run_ahead;
    return greater(waits ? first_task_ : 0,
                   route.link == Link::kLocal ? complete_after_.at(route.tensor) : 0);
  }

  // Tasks of one operator often hold the same range, such as a norm's gain.
  bool is_held_already(const Load& load, size_t port) const {
    if (!continues_operator_ || load.gather) return false;
    const Load* earlier = streams_.load_of(streams_.tasks.back().inputs[port]);
    return earlier != nullptr && !earlier->gather && earlier->tensor == load.tensor &&
           earlier->region == load.region;
  }

  // A phase's bulk loads become urgent when the input that its first task waits for arrives.
  void mark_urgency(const Task& task) {
    if (urgent_at_ < 0) {
      urgent_at_ = 0;
      for (const TaskInput& input : task.inputs)
        if (input.flow == Flow::kSmall && !input.comes_later)
          urgent_at_ = greater(urgent_at_, input.load + 1);
    }
    std::vector<Load>& loads = streams_.flow(Flow::kBulk);
    for (; first_bulk_load_ < std::ssize(loads); ++first_bulk_load_)
      loads[first_bulk_load_].urgent_at = urgent_at_;
  }

  const Plan& plan_;
  CoreStreams& streams_;
  bool continues_operator_ = false;
  int first_task_ = 0;  // of the current phase
  int first_bulk_load_ = 0;
  int urgent_at_ = -1;
  std::map<int, int> complete_after_;  // tasks, by local tensor
};

// What is read once should not push out of L2 what is read again.
void mark_single_reads(Program& program) {
  std::vector<int64_t> bytes_read(program.tensors.size());
  for (const CoreStreams& streams : program.cores)
    for (const Load& load : streams.flow(Flow::kBulk))
      if (!load.gather || load.table >= 0) bytes_read[load.tensor] += program.bytes_of(load);
  for (CoreStreams& streams : program.cores)
    for (Load& load : streams.flow(Flow::kBulk))
      load.read_once =
          !load.is_held() && bytes_read[load.tensor] <= program.tensors[load.tensor].layout.bytes();
}

}  // namespace

void emit(Plan& plan) {
  plan.program.cores.resize(plan.program.machine.cores);
  std::vector<CoreEmitter> emitters;
  emitters.reserve(plan.program.cores.size());
  for (CoreStreams& streams : plan.program.cores) emitters.emplace_back(plan, streams);
  std::vector<size_t> counts(emitters.size());
  for (const PlannedTask& task : plan.tasks) ++counts[task.core];
  for (size_t core = 0; core < counts.size(); ++core) plan.program.cores[core].tasks.reserve(counts[core]);
  for (PlannedTask& task : std::exchange(plan.tasks, {})) emitters[task.core].add(std::move(task));
  if (plan.schedule.evict_first) mark_single_reads(plan.program);
}

}  // namespace vdcores::compiler
