#include "runtime/cuda/host/cuda_backend.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <typeindex>
#include <utility>

#include "runtime/cuda/control.h"
#include "runtime/cuda/host/context.h"
#include "runtime/cuda/host/kernel_compiler.h"
#include "runtime/cuda/roof.cuh"

namespace vdcores::gpu {
namespace {

using Notice = std::function<void(const std::string&)>;

/// The card, or an older one that VDCORES_ARCHITECTURE has it stand in for.
Machine machine_of(const Context& context) {
  const Machine& card = context.machine();
  const char* wanted = std::getenv("VDCORES_ARCHITECTURE");
  if (wanted == nullptr || *wanted == '\0') return card;
  for (int architecture = 80; architecture <= card.architecture; ++architecture)
    if (wanted == fmt::format("sm_{}", architecture))
      return Machine::gpu(card.name, card.cores, context.block_shared_bytes(), architecture);
  refuse("VDCORES_ARCHITECTURE must be from sm_80 to sm_{} on {}, not '{}'", card.architecture, card.name,
         wanted);
}

Buffer as_buffer(Owned memory) { return {static_cast<std::byte*>(memory.release()), memory.get_deleter()}; }

class CudaBackend final : public Backend {
 public:
  CudaBackend(Handlers handlers, const Nvrtc& nvrtc, const Context& context, int device, Notice on_notice)
      : Backend(machine_of(context), handlers.names),
        context_(context),
        device_(device),
        on_notice_(std::move(on_notice)),
        compiler_(nvrtc, {machine().architecture, machine().architecture != context.machine().architecture},
                  std::move(handlers)) {
    for (Slot& slot : slots_) slot.ended = context_.make_event(Driver::kEventWithoutTiming);
  }
  ~CudaBackend() override { shut_down(); }

  std::string description() const override { return fmt::format("cuda:{} ({})", device_, machine().name); }
  bool is_gpu() const override { return true; }
  int cuda_device() const override { return device_; }
  int64_t free_bytes() const override { return memory().first; }
  int64_t total_bytes() const override { return memory().second; }

  Buffer allocate(int64_t bytes) override {
    const Driver& cuda = context_.enter();
    void* address = nullptr;
    const Driver::Status status = cuda.allocate(&address, std::max<int64_t>(bytes, 1));
    if (status == Driver::kOutOfMemory)
      refuse("too little memory: {} has {} MiB free, and {} MiB more are needed", description(),
             free_bytes() >> 20, bytes >> 20);
    cuda.check(status, "allocate memory");
    Buffer buffer = as_buffer(context_.own(address, cuda.free));
    fill(buffer.get(), 0, bytes);
    return buffer;
  }

  Buffer allocate_results(int64_t bytes) override {
    void* address = nullptr;
    context_.call("pin host memory", &Driver::allocate_pinned, &address, std::max<int64_t>(bytes, 1),
                  Driver::kMappedToDevice);
    std::memset(address, 0, bytes);
    return as_buffer(context_.own(address, driver().free_pinned));
  }

  // Each thread copies on a stream of its own, beside the runs.
  void upload(std::byte* to, const void* from, int64_t bytes) override { copy(to, from, bytes); }
  void download(void* to, const std::byte* from, int64_t bytes) override { copy(to, from, bytes); }
  void fill(std::byte* to, uint8_t value, int64_t bytes) override {
    if (bytes == 0) return;
    context_.call("fill memory", &Driver::fill, to, value, bytes, Driver::thread_stream());
    context_.call("fill memory", &Driver::await_stream, Driver::thread_stream());
  }

  void copy_in_order(std::byte* to, const std::byte* from, int64_t bytes) override {
    if (bytes > 0) context_.call("copy memory", &Driver::copy, to, from, bytes, run_stream_);
  }

  void fill_in_order(std::byte* to, uint8_t value, int64_t bytes) override {
    if (bytes > 0) context_.call("fill memory", &Driver::fill, to, value, bytes, run_stream_);
  }

  void use_stream(void* stream) override {
    if (std::exchange(run_stream_, stream) == stream || started_ == finished_) return;
    context_.call("join streams", &Driver::make_stream_wait, run_stream_,
                  slots_[(started_ - 1) % kMaxInFlight].ended.get(), 0);
  }

  void begin_compiling(const std::vector<KernelSpec>& kernels) override {
    if (is_observed()) return;  // that takes other kernels, and only a few
    for (const KernelSpec& spec : kernels) compiler_.begin(compiler_.source_of(spec));
  }

  bool is_compiling() override { return compiler_.is_busy(); }

  void finish_compiling(const Progress& progress) override {
    compiler_.finish(progress);
    if (const std::string problem = compiler_.take_cache_problem(); !problem.empty() && on_notice_)
      on_notice_(fmt::format("Kernels will be compiled again at the next start, because {}.", problem));
  }

  double read_roof_ms(int64_t bytes) override;

 private:
  /// What one run in flight owns.
  struct Slot {
    Buffer staging, table;
    int64_t capacity = 0;
    Owned ended;
  };

  std::pair<int64_t, int64_t> memory() const {
    size_t free = 0, total = 0;
    context_.call("measure free memory", &Driver::memory_info, &free, &total);
    return {free, total};
  }

  void copy(void* to, const void* from, int64_t bytes,
            Driver::Handle stream = Driver::thread_stream()) const {
    if (bytes == 0) return;
    context_.call("copy memory", &Driver::copy, to, from, bytes, stream);
    context_.call("copy memory", &Driver::await_stream, stream);
  }

  /// Waits for the source to be compiled, without keeping other threads from their own.
  Driver::Handle function_of(const std::string& source, const char* name) {
    const std::shared_future<CompiledCode> code = compiler_.begin(source, true);
    code.wait();
    const std::scoped_lock lock(mutex_);
    Owned& module = modules_[source];
    if (!module) module = context_.load_module(code.get().image);
    return context_.function_of(module, name);
  }

  /// Jobs round the weights while programs load, and do not wait for those to load their kernels.
  Driver::Handle function_of(const JobSpec& spec) {
    const std::scoped_lock lock(jobs_mutex_);
    Driver::Handle& function = jobs_[*spec.type];
    if (function == nullptr)
      function = function_of(KernelCompiler::source_of(spec), KernelCompiler::kJobEntry);
    return function;
  }

  void run_job(const AnyJob& job, const std::function<void()>& /*on_host*/) override {
    constexpr int kJobThreads = 64;
    const void* arguments[] = {job.data, &job.count};
    context_.call("launch a kernel", &Driver::launch, function_of(job.spec), ceil_div(job.count, kJobThreads),
                  1, 1, kJobThreads, 1, 1, 0, Driver::thread_stream(), const_cast<void**>(arguments),
                  nullptr);
    context_.call("finish a kernel", &Driver::await_stream, Driver::thread_stream());
  }

  const Kernel& kernel_for(const KernelSpec& spec) override {
    std::unique_lock lock(mutex_);
    if (const auto found = kernels_.find(spec); found != kernels_.end()) return found->second;
    lock.unlock();
    Kernel kernel{{spec.handlers.begin(), spec.handlers.end()},
                  function_of(compiler_.source_of(spec), KernelCompiler::kEntry)};
    lock.lock();
    return kernels_.try_emplace(spec, std::move(kernel)).first->second;
  }

  // The table goes up while the run before is still going, so that nothing stands between two kernels.
  const int32_t* place(std::span<const int32_t> table, Slot& slot) {
    if (const auto bytes = static_cast<int64_t>(table.size_bytes()); bytes > slot.capacity) {
      constexpr int64_t kSmallest = 1 << 20;  // growing waits for the device, so it should be rare
      const int64_t capacity = std::max(kSmallest, 2 * bytes);
      slot.staging = allocate_results(capacity);
      slot.table = allocate(capacity);
      slot.capacity = capacity;
    }
    std::ranges::copy(table, reinterpret_cast<int32_t*>(slot.staging.get()));
    copy(slot.table.get(), slot.staging.get(), static_cast<int64_t>(table.size_bytes()), table_stream_.get());
    return reinterpret_cast<const int32_t*>(slot.table.get());
  }

  void start(const Kernel& kernel, int cores, Frame frame, std::span<const int32_t> table) override {
    Slot& slot = slots_[started_ % kMaxInFlight];
    if (frame.table == nullptr) frame.table = place(table, slot);

    // A cooperative launch makes all blocks resident at once, or fails.
    void* arguments[] = {&frame};
    using Attribute = Driver::LaunchAttribute;
    const Attribute attributes[] = {{Attribute::kCooperative, {1}}, {Attribute::kClusterBlocks, {2, 1, 1}}};
    const Driver::Launch launch{.blocks = {static_cast<unsigned>(cores), 1, 1},
                                .threads = {kThreads, 1, 1},
                                .shared_bytes = frame.shared_bytes,
                                .stream = run_stream_,
                                .attributes = attributes,
                                .attribute_count = frame.has_pairs ? 2U : 1U};
    context_.call("launch the virtual cores", &Driver::launch_with, &launch, kernel.function, arguments,
                  nullptr);
    context_.call("record an event", &Driver::record_event, slot.ended.get(), run_stream_);
    ++started_;
  }

  void finish() override {
    try {
      context_.call("finish a run", &Driver::await_event, slots_[finished_++ % kMaxInFlight].ended.get());
    } catch (const DeviceError&) {
      finished_ = started_;
      throw;
    }
  }

  Context context_;
  int device_;
  Notice on_notice_;
  KernelCompiler compiler_;
  std::mutex mutex_;                      // guards the next two
  std::map<std::string, Owned> modules_;  // by source
  std::map<KernelSpec, Kernel> kernels_;
  std::mutex jobs_mutex_;
  std::map<std::type_index, Driver::Handle> jobs_;
  Owned stream_ = context_.make_stream();
  Owned table_stream_ = context_.make_stream();  // a thread's own would wait for runs on the default stream
  Driver::Handle run_stream_ = stream_.get();
  std::array<Slot, kMaxInFlight> slots_;
  uint64_t started_ = 0, finished_ = 0;
};

double CudaBackend::read_roof_ms(int64_t bytes) {
  constexpr int kRounds = 5, kReads = 4;
  const std::string source = "#include \"runtime/cuda/roof.cuh\"\n";
  // A few gigabytes read as fast as any more would, and may be all that is free.
  const int64_t sample = std::min(bytes, free_bytes() / 10 * 9);
  const Buffer buffer = allocate(sample);
  const auto launch = [&](Driver::Handle function) {
    std::byte* data = buffer.get();
    size_t units = sample / kUnitBytes;
    void* arguments[] = {static_cast<void*>(&data), &units};
    context_.call("read memory", &Driver::launch, function,
                  ceil_div<int64_t>(sample, kUnitBytes * kRoofThreads * kRoofUnitsPerThread), 1, 1,
                  kRoofThreads, 1, 1, 0, stream_.get(), arguments, nullptr);
  };
  launch(function_of(source, "noise"));
  const Driver::Handle plain_read = function_of(source, "plain_read");
  const Owned begin = context_.make_event(0), end = context_.make_event(0);
  std::array<float, kRounds> times{};
  for (float& ms : times) {
    for (int read = -1; read < kReads; ++read) {
      if (read == 0) context_.call("record an event", &Driver::record_event, begin.get(), stream_.get());
      launch(plain_read);
    }
    context_.call("record an event", &Driver::record_event, end.get(), stream_.get());
    context_.call("read memory", &Driver::await_event, end.get());
    context_.call("time a read", &Driver::elapsed_ms, &ms, begin.get(), end.get());
  }
  std::ranges::sort(times);
  return times[kRounds / 2] / kReads * static_cast<double>(bytes) / static_cast<double>(sample);
}

}  // namespace

std::unique_ptr<Backend> make_backend(Handlers handlers, int device, const Notice& on_notice) {
  const Nvrtc nvrtc = Nvrtc::find(driver_version());
  return std::make_unique<CudaBackend>(std::move(handlers), nvrtc, Context(device), device, on_notice);
}

}  // namespace vdcores::gpu
