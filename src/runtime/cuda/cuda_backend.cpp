#include "runtime/cuda/cuda_backend.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/require.h"
#include "runtime/cuda/control.h"
#include "runtime/cuda/roof.h"

namespace vdcores::gpu {
namespace {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw DeviceError(fmt::format("CUDA could not {}: {}", action, cudaGetErrorString(status)));
}

using StreamHandle = std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)>;
using EventHandle = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;

StreamHandle make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return {stream, cudaStreamDestroy};
}

EventHandle make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "create an event");
  return {event, cudaEventDestroy};
}

cudaDeviceProp open_device(int device, const std::vector<Kernel>& kernels) {
  int driver = 0, count = 0;
  cudaDriverGetVersion(&driver);
  require(driver > 0, "no NVIDIA driver is installed");
  const cudaError_t status = cudaGetDeviceCount(&count);
  require(status != cudaErrorInsufficientDriver,
          "the NVIDIA driver supports CUDA {}.{}, and this build needs {}; update the driver", driver / 1000,
          driver % 1000 / 10, CUDART_VERSION / 1000);
  require(status == cudaSuccess, "no GPU can be used: {}", cudaGetErrorString(status));
  require(device < count, "there is no cuda:{}; this machine has {} GPU(s)", device, count);

  cudaDeviceProp card{};
  check(cudaGetDeviceProperties(&card, device), "describe the GPU");
  require(card.major >= 8, "{} is sm_{}{}, and VDCores needs sm_80 or newer", card.name, card.major,
          card.minor);
  check(cudaSetDevice(device), "open the GPU");
  for (const Kernel& kernel : kernels)
    for (const void* function : {kernel.function, kernel.untraced}) {
      const cudaError_t found = cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                     static_cast<int>(card.sharedMemPerBlockOptin));
      cudaGetLastError();
      require(found == cudaSuccess,
              "this build has no code for {} ({}); build with -DVDCORES_CUDA_ARCHITECTURES={}{}{}", card.name,
              cudaGetErrorString(found), card.major, card.minor, card.major == 9 ? "a" : "");
    }
  return card;
}

std::vector<Backend::HandlerSet> handler_sets(const std::vector<Kernel>& kernels) {
  std::vector<Backend::HandlerSet> sets(kernels.size());
  std::ranges::transform(kernels, sets.begin(), &Kernel::handlers);
  return sets;
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(const std::vector<Kernel>& kernels, int device, const cudaDeviceProp& card)
      : Backend(Machine::gpu(card.name, card.multiProcessorCount,
                             static_cast<int>(card.sharedMemPerBlockOptin), card.major >= 9),
                handler_sets(kernels)),
        kernels_(kernels),
        device_(device) {}
  ~CudaBackend() override { shut_down(); }

  std::string description() const override { return fmt::format("cuda:{} ({})", device_, machine().name); }
  bool is_gpu() const override { return true; }
  int cuda_device() const override { return device_; }
  int64_t free_bytes() const override { return memory().first; }
  int64_t total_bytes() const override { return memory().second; }

  Buffer allocate(int64_t bytes) override {
    enter();
    void* address = nullptr;
    const cudaError_t status = cudaMalloc(&address, std::max<int64_t>(bytes, 1));
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      refuse("too little memory: {} has {} MiB free, and {} MiB more are needed", description(),
             free_bytes() >> 20, bytes >> 20);
    }
    check(status, "allocate memory");
    Buffer buffer(static_cast<std::byte*>(address), cudaFree);
    fill(buffer.get(), 0, bytes);
    return buffer;
  }

  Buffer allocate_results(int64_t bytes) override {
    enter();
    void* address = nullptr;
    check(cudaHostAlloc(&address, std::max<int64_t>(bytes, 1), cudaHostAllocMapped), "pin host memory");
    std::memset(address, 0, bytes);
    return {static_cast<std::byte*>(address), cudaFreeHost};
  }

  // Each thread copies on a stream of its own, beside the runs.
  void upload(std::byte* to, const void* from, int64_t bytes) override { copy(to, from, bytes); }
  void download(void* to, const std::byte* from, int64_t bytes) override { copy(to, from, bytes); }
  void fill(std::byte* to, uint8_t value, int64_t bytes) override {
    if (bytes == 0) return;
    enter();
    check(cudaMemsetAsync(to, value, bytes, cudaStreamPerThread), "fill memory");
    check(cudaStreamSynchronize(cudaStreamPerThread), "fill memory");
  }

  void copy_in_order(std::byte* to, const std::byte* from, int64_t bytes) override {
    enter();
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, run_stream_), "copy memory");
  }

  void use_stream(void* stream) override {
    if (std::exchange(run_stream_, static_cast<cudaStream_t>(stream)) == stream || started_ == finished_)
      return;
    enter();
    check(cudaStreamWaitEvent(run_stream_, slots_[(started_ - 1) % kMaxInFlight].ended.get()),
          "join streams");
  }

  double read_roof_ms(int64_t bytes) override;

 private:
  /// What one run in flight owns.
  struct Slot {
    Buffer staging, table;
    int64_t capacity = 0;
    EventHandle ended = make_event(cudaEventDisableTiming);
  };

  void enter() const { check(cudaSetDevice(device_), "select the GPU"); }

  std::pair<int64_t, int64_t> memory() const {
    enter();
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "measure free memory");
    return {free, total};
  }

  void copy(void* to, const void* from, int64_t bytes, cudaStream_t stream = cudaStreamPerThread) const {
    if (bytes == 0) return;
    enter();
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copy memory");
    check(cudaStreamSynchronize(stream), "copy memory");
  }

  // The table goes up while the run before is still going, so that nothing stands between two kernels.
  void start(int set, int cores, Frame frame, std::span<const int32_t> table) override {
    enter();
    Slot& slot = slots_[started_ % kMaxInFlight];
    if (const auto bytes = static_cast<int64_t>(table.size_bytes()); bytes > slot.capacity) {
      constexpr int64_t kSmallest = 1 << 20;  // growing waits for the device, so it should be rare
      const int64_t capacity = std::max(kSmallest, 2 * bytes);
      slot.staging = allocate_results(capacity);
      slot.table = allocate(capacity);
      slot.capacity = capacity;
    }
    std::ranges::copy(table, reinterpret_cast<int32_t*>(slot.staging.get()));
    copy(slot.table.get(), slot.staging.get(), static_cast<int64_t>(table.size_bytes()), table_stream_.get());
    frame.table = reinterpret_cast<const int32_t*>(slot.table.get());

    // A cooperative launch makes all blocks resident at once, or fails.
    void* arguments[] = {&frame};
    const void* function = frame.task_stamps != nullptr ? kernels_[set].function : kernels_[set].untraced;
    check(cudaLaunchCooperativeKernel(function, dim3(cores), dim3(kThreads), arguments, frame.shared_bytes,
                                      run_stream_),
          "launch the virtual cores");
    check(cudaEventRecord(slot.ended.get(), run_stream_), "record an event");
    ++started_;
  }

  void finish() override {
    const cudaError_t status = cudaEventSynchronize(slots_[finished_++ % kMaxInFlight].ended.get());
    if (status != cudaSuccess) finished_ = started_;
    check(status, "finish a run");
  }

  void fill_in_order(std::byte* to, uint8_t value, int64_t bytes) override {
    enter();
    if (bytes > 0) check(cudaMemsetAsync(to, value, bytes, run_stream_), "fill memory");
  }

  std::vector<Kernel> kernels_;
  int device_;
  StreamHandle stream_ = make_stream();
  StreamHandle table_stream_ = make_stream();  // a thread's own would wait for runs on the default stream
  cudaStream_t run_stream_ = stream_.get();
  std::array<Slot, kMaxInFlight> slots_;
  uint64_t started_ = 0, finished_ = 0;
};

double CudaBackend::read_roof_ms(int64_t bytes) {
  constexpr int kRounds = 5, kReads = 4;
  // A few gigabytes read as fast as any more would, and may be all that is free.
  const int64_t sample = std::min(bytes, free_bytes() / 10 * 9);
  const Buffer data = allocate(sample);
  launch_noise(data.get(), sample, stream_.get());
  const EventHandle begin = make_event(cudaEventDefault), end = make_event(cudaEventDefault);
  std::array<float, kRounds> times{};
  for (float& ms : times) {
    for (int read = -1; read < kReads; ++read) {
      if (read == 0) check(cudaEventRecord(begin.get(), stream_.get()), "record an event");
      launch_plain_read(data.get(), sample, stream_.get());
    }
    check(cudaEventRecord(end.get(), stream_.get()), "record an event");
    check(cudaEventSynchronize(end.get()), "read memory");
    check(cudaEventElapsedTime(&ms, begin.get(), end.get()), "time a read");
  }
  std::ranges::sort(times);
  return times[kRounds / 2] / kReads * static_cast<double>(bytes) / static_cast<double>(sample);
}

}  // namespace

std::unique_ptr<Backend> make_backend(std::vector<Kernel> kernels, int device) {
  const cudaDeviceProp card = open_device(device, kernels);
  return std::make_unique<CudaBackend>(kernels, device, card);
}

}  // namespace vdcores::gpu
