#include "runtime/backend.h"

#include <algorithm>
#include <utility>

#include "base/require.h"
#include "runtime/fault_report.h"

namespace vdcores {

class Executable {
 public:
  explicit Executable(const Program& program) : reporter(program) {}

  FaultReporter reporter;
  std::optional<Program> observed;
  Frame frame{};  // all that is the same in every run
  KernelSpec spec;
  const Kernel* kernel = nullptr;
  int cores = 0;
  size_t tasks = 0, loads = 0, arguments = 0;
  int64_t arena_bytes = 0, counter_bytes = 0, polled_bytes = 0;
  std::vector<Buffer> code;
  Buffer counters;
  Buffer polled;  // two arenas: a run fills one and poisons the other
  uint32_t epoch = 0;
};

namespace {

constexpr uint8_t kPoisonByte = 0xFF;

void lay_out_shared(const Program& program, Frame& frame) {
  uint32_t next = code::kControlBytes;
  const auto take = [&](int bytes) { return std::exchange(next, next + bytes); };
  for (int flow = 0; flow < kFlows; ++flow) {
    const Ring& ring = program.shared.rings[flow];
    frame.rings[flow] = {take(ring.bytes()), static_cast<uint32_t>(ring.slots),
                         static_cast<uint32_t>(ring.slot_bytes)};
  }
  frame.held_offset = take(program.shared.held_bytes);
  frame.scratch_offset = take(program.shared.scratch_bytes);
  frame.shared_bytes = next;

  const int slots = program.shared.rings[static_cast<int>(Flow::kBulk)].slots;
  frame.ahead_in_flight = std::min(program.pacing.ahead_in_flight, slots);
  frame.prefetched = program.pacing.prefetched;
  frame.cycles_per_kib = program.machine.cycles_per_kib;
  frame.urgent_in_flight = std::min(program.pacing.urgent_in_flight, slots);
  frame.has_pairs = std::ranges::any_of(program.cores, [](const CoreStreams& streams) {
    return std::ranges::any_of(streams.flow(Flow::kSmall), &Load::is_paired);
  });
  frame.bulk_copies = program.machine.bulk_copies;
}

template <class T>
int64_t bytes_of(const std::vector<T>& items) {
  return static_cast<int64_t>(items.size() * sizeof(T));
}

}  // namespace

Backend::Backend(Machine machine, std::vector<std::string> handlers)
    : machine_(std::move(machine)), handlers_(std::move(handlers)) {}

Backend::~Backend() = default;

void Backend::shut_down() noexcept {
  try {
    for (; !runs_.empty(); runs_.pop_front()) finish();
  } catch (const std::exception&) {
    runs_.clear();  // nobody is left to tell
  }
  arena_.reset();
  aborted_.reset();
  faults_.reset();
}

std::shared_ptr<Executable> Backend::load(const VerifiedProgram& program, const Bindings& bindings) {
  const Machine& wanted = program->machine;
  // Threads can take turns at any number of cores, but a GPU's blocks must all be resident.
  require(!is_gpu() || (wanted.cores <= machine_.cores && wanted.shared_bytes <= machine_.shared_bytes &&
                        (machine_.bulk_copies || !wanted.bulk_copies)),
          "a program for {} does not fit {}", wanted.name, description());

  auto executable = std::make_shared<Executable>(*program);
  Executable& loaded = *executable;
  if (observer_) loaded.observed = *program;
  loaded.spec = KernelSpec::of(program->nodes, wanted, program->spare_handlers);
  loaded.spec.traced = loaded.observed.has_value();
  for (const std::string& handler : loaded.spec.handlers)
    require(std::ranges::count(handlers_, handler) > 0, "{} is not among the handlers of {}", handler,
            description());
  loaded.kernel = &kernel_for(loaded.spec);
  const Image image = encode(program, loaded.kernel->handlers, bindings);
  const auto place = [&]<class T>(const std::vector<T>& items) {
    std::byte* address = loaded.code.emplace_back(allocate(bytes_of(items))).get();
    upload(address, items.data(), bytes_of(items));
    return reinterpret_cast<const T*>(address);
  };
  Frame& frame = loaded.frame;
  frame.cores = place(image.cores);
  frame.tasks = place(image.tasks);
  frame.loads = place(image.loads);
  if (program->carried >= 0)
    frame.carried = reinterpret_cast<int32_t*>(bindings(program->tensors[program->carried]));
  lay_out_shared(*program, frame);

  loaded.cores = wanted.cores;
  loaded.tasks = image.tasks.size();
  loaded.loads = image.loads.size();
  loaded.arguments = std::ranges::count(program->tensors, Storage::kArgument, &Tensor::storage);
  loaded.arena_bytes = program->arena_bytes;
  loaded.polled_bytes = program->polled_bytes;
  loaded.counter_bytes = bytes_of(program->counters) * code::kCounterWords;
  loaded.counters = allocate(loaded.counter_bytes);
  loaded.polled = allocate(2 * loaded.polled_bytes);
  frame.counters = reinterpret_cast<uint32_t*>(loaded.counters.get());
  reset(loaded);
  return executable;
}

void Backend::reset(Executable& executable) {
  fill(executable.counters.get(), 0, executable.counter_bytes);
  fill(executable.polled.get(), kPoisonByte, 2 * executable.polled_bytes);
  executable.epoch = 0;
}

void Backend::reserve_arena(const Executable& executable) {
  if (executable.arena_bytes <= arena_bytes_) return;
  arena_ = allocate(executable.arena_bytes);
  arena_bytes_ = executable.arena_bytes;
}

void Backend::launch(const std::shared_ptr<Executable>& executable, const Launch& launch) {
  Executable& loaded = *executable;
  require(launch.arguments.size() == loaded.arguments, "the program takes {} arguments, not {}",
          loaded.arguments, launch.arguments.size());
  require(in_flight() < kMaxInFlight, "{} runs are in flight already", kMaxInFlight);
  if (!aborted_) {
    faults_ = allocate_results(kMaxInFlight * sizeof(Fault));
    aborted_ = allocate(sizeof(uint32_t));
  }
  reserve_arena(loaded);
  PendingRun run{
      .executable = executable, .arena = arena_, .trace = launch.trace, .placed_table = launch.placed_table};
  if (loaded.observed) run.table.assign(launch.table.begin(), launch.table.end());
  const Kernel* kernel = loaded.kernel;
  if (launch.trace != nullptr || loaded.observed) {
    KernelSpec traced = loaded.spec;
    traced.traced = true;
    kernel = &kernel_for(traced);
    run.task_stamps = allocate(static_cast<int64_t>(loaded.tasks * sizeof(TaskStamp)));
    run.load_stamps = allocate(static_cast<int64_t>(loaded.loads * sizeof(LoadStamp)));
  }

  Frame frame = loaded.frame;
  frame.table = launch.placed_table;
  frame.epoch = loaded.epoch + 1;
  const bool second_arena = frame.epoch % 2 == 0;
  frame.bases.of[code::kArena] = arena_.get();
  frame.bases.of[code::kPolled] = loaded.polled.get() + (second_arena ? loaded.polled_bytes : 0);
  frame.bases.to_next_polled = second_arena ? -loaded.polled_bytes : loaded.polled_bytes;
  std::ranges::copy(launch.arguments, frame.bases.of + code::kFirstArgument);
  frame.deadline_us = static_cast<uint32_t>(std::min<int64_t>(options_.deadline.count(), INT32_MAX / 2));
  frame.aborted = reinterpret_cast<uint32_t*>(aborted_.get());
  frame.fault = reinterpret_cast<Fault*>(faults_.get()) + launched_ % kMaxInFlight;
  frame.task_stamps = reinterpret_cast<TaskStamp*>(run.task_stamps.get());
  frame.load_stamps = reinterpret_cast<LoadStamp*>(run.load_stamps.get());

  if (options_.poison) fill_in_order(arena_.get(), kPoisonByte, loaded.arena_bytes);
  start(*kernel, loaded.cores, frame, launch.table);
  ++loaded.epoch;
  ++launched_;
  runs_.push_back(std::move(run));
}

void Backend::wait() {
  require(!runs_.empty(), "no run is in flight");
  Fault& fault = reinterpret_cast<Fault*>(faults_.get())[(launched_ - runs_.size()) % kMaxInFlight];
  try {
    finish();
  } catch (const std::exception&) {
    // `finish` has dropped the later runs too. None may have used its epoch.
    for (const PendingRun& run : std::exchange(runs_, {})) reset(*run.executable);
    throw;
  }
  if (fault.cause != WaitCause::kNone) recover(std::exchange(fault, {}));
  PendingRun run = std::move(runs_.front());
  runs_.pop_front();
  if (run.trace != nullptr || run.executable->observed) deliver_trace(run);
}

void Backend::deliver_trace(PendingRun& run) {
  const Executable& loaded = *run.executable;
  Trace trace{std::vector<TaskStamp>(loaded.tasks), std::vector<LoadStamp>(loaded.loads)};
  download(trace.tasks.data(), run.task_stamps.get(), bytes_of(trace.tasks));
  download(trace.loads.data(), run.load_stamps.get(), bytes_of(trace.loads));
  if (run.placed_table != nullptr)
    download(run.table.data(), reinterpret_cast<const std::byte*>(run.placed_table), bytes_of(run.table));
  if (loaded.observed && observer_) observer_(*loaded.observed, run.table, trace);
  if (run.trace != nullptr) *run.trace = std::move(trace);
}

void Backend::recover(const Fault& fault) {
  const std::deque<PendingRun> lost = std::exchange(runs_, {});
  for (size_t queued = 1; queued < lost.size(); ++queued) finish();
  for (const PendingRun& run : lost) reset(*run.executable);
  fill(aborted_.get(), 0, sizeof(uint32_t));
  throw DeviceError(lost.front().executable->reporter.explain(fault));
}

}  // namespace vdcores
