#include <algorithm>
#include <bit>
#include <cstdint>

#include "isa/verifier/checks.h"

namespace vdcores::verifier {
namespace {

template <class Items>
bool is_index(int index, const Items& items) {
  return index >= 0 && index < std::ssize(items);
}

bool is_within(Span span, int limit) { return span.size > 0 && Span{0, limit}.contains(span); }

void check_bounds(const Tensor& tensor, const Region& region, bool gathered, const TaskCheck& check) {
  const auto [rows, cols] = region;
  check((gathered || is_within(rows, tensor.layout.rows)) && is_within(cols, tensor.layout.cols),
        "uses [{}:{}, {}:{}] of '{}', out of its bounds of {} x {}", rows.begin, rows.end(), cols.begin,
        cols.end(), tensor.name, tensor.layout.rows, tensor.layout.cols);
}

void check_tensors(const Program& program) {
  for (const Tensor& tensor : program.tensors) {
    const Layout& layout = tensor.layout;
    require(layout.rows > 0 && layout.cols > 0 && std::has_single_bit(static_cast<unsigned>(layout.group)) &&
                layout.pitch() <= INT32_MAX && layout.pitch() % kUnitBytes == 0,
            "'{}' has an impossible layout", tensor.name);
    const int64_t room = tensor.storage == Storage::kArena    ? program.arena_bytes
                         : tensor.storage == Storage::kPolled ? program.polled_bytes
                                                              : program.shared.held_bytes;
    require(tensor.is_external() || (tensor.offset >= 0 && tensor.offset % kUnitBytes == 0 &&
                                     tensor.offset + layout.bytes() <= room),
            "'{}' lies outside its memory", tensor.name);
    require(tensor.storage != Storage::kArgument || (tensor.offset >= 0 && tensor.offset < kMaxArguments),
            "'{}' is one more than the {} arguments that a program can take", tensor.name, kMaxArguments);
  }
  require(program.carried < 0 || (is_index(program.carried, program.tensors) &&
                                  program.tensors[program.carried].storage == Storage::kState),
          "carried indices must be state");
}

void check_plan(const Program& program) {
  const Machine& machine = program.machine;
  require(std::ssize(program.cores) == machine.cores, "the program has {} cores, but {} has {}",
          program.cores.size(), machine.name, machine.cores);
  require(program.shared.bytes() <= machine.shared_bytes,
          "the program needs {} bytes of shared memory, but {} has {}", program.shared.bytes(), machine.name,
          machine.shared_bytes);
  for (const Ring& ring : program.shared.rings)
    require(ring.slots > 0 && ring.slots <= kMaxSlots && ring.slot_bytes % kUnitBytes == 0,
            "a ring cannot have {} slots of {} bytes", ring.slots, ring.slot_bytes);
  require(program.pacing.ahead_in_flight >= 0 && program.pacing.urgent_in_flight > 0,
          "at least one chunk must be allowed in flight");
}

void check_load(const Program& program, const TaskInput& input, const Load& load, const TaskCheck& check) {
  check(is_index(load.tensor, program.tensors), "loads no tensor");
  const Tensor& tensor = program.tensors[load.tensor];
  check((load.link == Link::kLocal) == (tensor.storage == Storage::kLocal) &&
            (load.link != Link::kLocal || !load.gather),
        "can load '{}' by a local link only if it is local and not gathered, and must then", tensor.name);
  const Layout chunk = program.chunk_layout(load);
  const auto [rows, cols] = load.region;
  check_bounds(tensor, load.region, load.gather.has_value(), check);

  const int unit = kUnitBytes / size_of(chunk.dtype);
  check(chunk.rows > 0 && chunk.cols > 0 && cols.begin % unit == 0 &&
            (chunk.cols % unit == 0 || chunk.cols >= cols.size) &&
            (load.gather || rows.begin % chunk.group == 0) &&
            (chunk.rows % chunk.group == 0 || (!load.gather && chunk.rows >= rows.size)),
        "cuts '{}' inside a 16-byte unit or a row group", tensor.name);
  check(load.after >= 0 && load.after <= check.task.index, "loads '{}' only after it has itself finished",
        tensor.name);
  check(load.link != Link::kCounter || is_index(load.counter, program.counters), "waits on no counter");
  const bool by_threads =
      load.link == Link::kPolled || load.link == Link::kLocal || chunk.group != tensor.layout.group;
  check(!by_threads || input.flow == Flow::kSmall,
        "polls, copies locally or picks rows of '{}' on the bulk flow", tensor.name);

  check(load.is_held() == (input.kind == PortKind::kHeld), "and its load of '{}' disagree", tensor.name);
  if (load.is_held()) {
    check(!load.is_listed() && chunk.rows == rows.size && chunk.cols == cols.size,
          "holds only a part of its range of '{}'", tensor.name);
    check(load.held_offset % kUnitBytes == 0 &&
              load.held_offset + chunk.bytes() <= program.shared.held_bytes && load.barrier >= 0 &&
              load.barrier < kHeldBarriers,
          "holds {} bytes of '{}', which do not fit its held memory", chunk.bytes(), tensor.name);
  } else {
    const int slot_bytes = program.shared.rings[static_cast<int>(input.flow)].slot_bytes;
    check(chunk.bytes() <= slot_bytes && chunk.rows <= UINT16_MAX && chunk.cols <= UINT16_MAX,
          "streams '{}' in chunks of {} bytes, larger than its slots of {}", tensor.name, chunk.bytes(),
          slot_bytes);
  }
}

// The task's own hold on the table is what keeps it in place for the load.
void check_local_table(const Program& program, const Task& task, const Load& load, const TaskCheck& check) {
  const std::string& name = program.tensors[load.tensor].name;
  check((load.table >= 0) == (load.gather && load.gather->in_local_table),
        "and its load of '{}' disagree on a table", name);
  if (load.table < 0) return;
  check(is_index(load.table, program.tensors) &&
            std::ranges::count(task.inputs, load.table, &TaskInput::local) > 0,
        "gathers '{}' by a local table that it does not hold", name);
  const Layout& table = program.tensors[load.table].layout;
  const Span words =
      load.is_listed()
          ? Span{load.gather->list, kWordsOf<ListHead>}
          : Span{load.region.rows.begin, ceil_div(load.region.rows.size, program.chunk_layout(load).group)};
  check(table.dtype == DType::kI32 && table.rows == 1 && is_within(words, table.cols),
        "gathers '{}' by words that its local table does not have", name);
}

// Without run-ahead a bulk load stands still until it is urgent, so a later task must not decide that.
void check_urgency(const Program& program, int core) {
  const CoreStreams& streams = program.cores[core];
  int small_loads = 0;
  for (int index = 0; const Task& task : streams.tasks) {
    const TaskCheck check{program, {core, index++}};
    for (const TaskInput& input : task.inputs)
      if (input.flow == Flow::kSmall && !input.comes_later)
        small_loads = std::max(small_loads, input.load + 1);
    for (const TaskInput& input : task.inputs)
      if (const Load* load = streams.load_of(input))
        check(load->urgent_at >= 0 && load->urgent_at <= small_loads,
              "wants '{}' only once a later task's input has come", program.tensors[load->tensor].name);
  }
}

void check_outputs(const Program& program, const Task& task, const TaskCheck& check) {
  size_t stores = 0;
  for (const TaskOutput& output : task.outputs) {
    stores += output.stores.size();
    for (const Store& store : output.stores) {
      check(is_index(store.tensor, program.tensors), "writes no tensor");
      const Tensor& tensor = program.tensors[store.tensor];
      check(tensor.storage != Storage::kConstant, "writes the constant '{}'", tensor.name);
      check_bounds(tensor, output.region(store), false, check);
      check(tensor.layout.dtype == DType::kI32 || store.col % 2 == 0, "writes '{}' from an odd column",
            tensor.name);
      check(
          tensor.storage != Storage::kPolled || (tensor.layout.dtype != DType::kI32 && output.cols % 2 == 0),
          "cannot publish whole words of real numbers to the polled '{}'", tensor.name);
    }
  }
  check(stores <= kMaxStores, "has {} stores, and at most {} fit", stores, kMaxStores);
}

// A flow runs in order, so its loads must be in the order in which tasks wait for them: task by
// task, and within one the held ranges before the one stream, and that before any that comes later.
void check_flow_order(const Program& program, int core, Flow flow) {
  const CoreStreams& streams = program.cores[core];
  int next = 0;
  for (int index = 0; index < std::ssize(streams.tasks); ++index) {
    const TaskCheck check{program, {core, index}};
    const auto& inputs = streams.tasks[index].inputs;
    for (const TaskInput& input : inputs) {
      if (input.load < 0 || input.flow != flow || input.kind != PortKind::kHeld) continue;
      check(input.load <= next, "takes its loads out of order");
      next += input.load == next ? 1 : 0;
    }
    const int stream = next;
    for (const TaskInput& input : inputs) {
      if (input.load < 0 || input.flow != flow || input.kind != PortKind::kStream) continue;
      check((input.comes_later || input.load == stream) && input.load == next++,
            "takes its loads out of order, or two streams from one flow");
    }
  }
  require(next == std::ssize(streams.flow(flow)), "core {} has a load that no task takes", core);
}

// The nth paired load of a core goes with the nth of its partner.
void check_pairs(const Program& program, int core) {
  const auto paired_loads = [&](int of) {
    std::vector<const Load*> loads;
    if (!is_index(of, program.cores)) return loads;
    for (const Load& load : program.cores[of].flow(Flow::kSmall))
      if (load.is_paired) loads.push_back(&load);
    return loads;
  };
  const std::vector<const Load*> mine = paired_loads(core);
  const auto can_pair = [&](const Load* load, const Load* twin) { return program.can_pair(*load, *twin); };
  require(std::ranges::none_of(program.cores[core].flow(Flow::kBulk), &Load::is_paired) &&
              (mine.empty() || program.machine.pairs_cores()),
          "core {} pairs a load of the bulk flow, or on a machine that cannot", core);
  require(std::ranges::equal(mine, paired_loads(core ^ 1), can_pair),
          "cores {} and {} disagree on their paired loads", core, core ^ 1);
}

}  // namespace

void check_form(const Program& program) {
  check_plan(program);
  check_tensors(program);
  for_each_task(program, [&](const CoreStreams& streams, const Task& task, const TaskCheck& check) {
    require(is_index(task.node, program.nodes), "core {} has a task of no operator", check.task.core);
    check(task.inputs.size() <= kMaxInputs && task.outputs.size() <= kMaxOutputs, "has too many ports");
    check(task.signal < 0 || is_index(task.signal, program.counters), "signals no counter");
    check(program.nodes[task.node].scratch_bytes <= program.shared.scratch_bytes, "has too little scratch");
    for (const TaskInput& input : task.inputs) {
      check(input.load < std::ssize(streams.flow(input.flow)), "takes a load that does not exist");
      if (const Load* load = streams.load_of(input)) {
        check_load(program, input, *load, check);
        check_local_table(program, task, *load, check);
      }
      check(input.local < 0 || (input.kind == PortKind::kHeld && is_index(input.local, program.tensors) &&
                                program.tensors[input.local].storage == Storage::kLocal),
            "has a local link to no local tensor");
    }
    check_outputs(program, task, check);
  });
  for (int core = 0; core < std::ssize(program.cores); ++core) {
    for (const Flow flow : {Flow::kBulk, Flow::kSmall}) check_flow_order(program, core, flow);
    check_urgency(program, core);
  }
  for (int core = 0; core < std::ssize(program.cores); ++core) check_pairs(program, core);
}

}  // namespace vdcores::verifier
