#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/frame.h"
#include "runtime/image.h"
#include "runtime/kernel_spec.h"

namespace vdcores {

/// Memory of a back end, which must outlive it.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

/// A program in a back end's memory.
class Executable;

/// When every micro-op of a run waited and ran. The cores' streams lie end to end: each core's tasks,
/// and each core's bulk flow followed by its small flow.
struct Trace {
  std::vector<TaskStamp> tasks;
  std::vector<LoadStamp> loads;
};

struct Launch {
  std::span<const int32_t> table;     // copied
  std::vector<std::byte*> arguments;  // device addresses
  Trace* trace = nullptr;             // filled by the `wait` for this launch
  /// If set, `table` lies here on the device already, where earlier runs may change it, until this one has
  /// ended.
  const int32_t* placed_table = nullptr;
};

/// The code that runs a program's tasks.
struct Kernel {
  std::vector<std::string> handlers;  // in the order in which it numbers them
  void* function = nullptr;           // on a GPU
};

/// A device that runs programs, in the order launched. Any thread may allocate, copy and load; one
/// at a time may launch and wait.
class Backend {
 public:
  static constexpr int kMaxInFlight = 8;

  struct Options {
    std::chrono::microseconds deadline = std::chrono::seconds(10);  // of any one wait
    bool poison = false;  // fills arenas with NaN before each run, so that a missed dependency shows
  };

  using Observer = std::function<void(const Program&, std::span<const int32_t> table, const Trace&)>;

  using Progress = std::function<void(int done, int total)>;

  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend();

  const Machine& machine() const { return machine_; }
  void set_options(const Options& options) { options_ = options; }
  /// Traces every run of the programs that are loaded from now on, and has `wait` pass it to `observer`.
  void observe(Observer observer) { observer_ = std::move(observer); }

  /// In words, such as "cuda:0 (NVIDIA H100)".
  virtual std::string description() const = 0;
  virtual bool is_gpu() const = 0;
  /// The CUDA device whose memory this is, or -1 for the host's.
  virtual int cuda_device() const { return -1; }
  virtual int64_t free_bytes() const = 0;
  virtual int64_t total_bytes() const = 0;

  /// Zeroed. Throws `InputError` if there is not that much.
  virtual Buffer allocate(int64_t bytes) = 0;
  /// The same, but the host may read it directly once the run that wrote it has ended.
  virtual Buffer allocate_results(int64_t bytes) = 0;

  // These are complete when they return, and do not wait for runs.
  virtual void upload(std::byte* to, const void* from, int64_t bytes) = 0;
  virtual void download(void* to, const std::byte* from, int64_t bytes) = 0;
  virtual void fill(std::byte* to, uint8_t value, int64_t bytes) = 0;

  /// Calls `job(index)` on the device for each index below `count`, in any order. It is complete when it
  /// returns, and does not wait for runs.
  template <class Job>
  void for_each(const Job& job, int count) {
    run_job({JobSpec::of<Job>(), &job, count}, [&] {
      for (int index = 0; index < count; ++index) job(index);
    });
  }

  /// Copies within the device, in order with the runs.
  virtual void copy_in_order(std::byte* to, const std::byte* from, int64_t bytes) = 0;
  /// As `fill`, but in order with the runs.
  virtual void fill_in_order(std::byte* to, uint8_t value, int64_t bytes) = 0;
  /// Queues what follows on a `cudaStream_t` of the caller's. It still follows the runs before it.
  virtual void use_stream(void* /*stream*/) {}

  /// The time of a plain read of that many bytes, which bounds any program that needs them.
  virtual double read_roof_ms(int64_t bytes) = 0;

  /// Starts to compile kernels that later programs will need, side by side.
  virtual void begin_compiling(const std::vector<KernelSpec>& /*kernels*/) {}
  /// Whether the cache lacked any, and they have not been waited for.
  virtual bool is_compiling() { return false; }
  /// Waits for all that have been begun. Only those that the cache lacked count in `progress`.
  virtual void finish_compiling(const Progress& /*progress*/) {}

  /// Waits for the program's kernel, if that has to be compiled.
  std::shared_ptr<Executable> load(const VerifiedProgram& program, const Bindings& bindings);

  /// Makes room for the program's intermediate values now, rather than at its first launch.
  void reserve_arena(const Executable& executable);

  void launch(const std::shared_ptr<Executable>& executable, const Launch& launch);

  /// Waits for the oldest run. If a wait in it passed its deadline, this throws a `DeviceError` that
  /// says who waited for what. All runs in flight are then lost, and the next starts clean.
  void wait();

  int in_flight() const { return static_cast<int>(runs_.size()); }

 protected:
  /// `handlers` names all that a program may call.
  Backend(Machine machine, std::vector<std::string> handlers);

  bool is_observed() const { return static_cast<bool>(observer_); }

  struct AnyJob {
    JobSpec spec;
    const void* data;
    int count;
  };
  virtual void run_job(const AnyJob& /*job*/, const std::function<void()>& on_host) { on_host(); }

  /// It lasts as long as the back end. Any thread may ask.
  virtual const Kernel& kernel_for(const KernelSpec& spec) = 0;
  /// Queues a run on `cores` cores. The back end adds the table's address to a frame that has none.
  virtual void start(const Kernel& kernel, int cores, Frame frame, std::span<const int32_t> table) = 0;
  /// Waits for the oldest run that has not been waited for. If it throws, all runs are dropped.
  virtual void finish() = 0;

  /// Ends all runs and frees what this class holds. A derived class's destructor calls it first.
  void shut_down() noexcept;

 private:
  struct PendingRun {
    std::shared_ptr<Executable> executable;
    std::shared_ptr<std::byte> arena;
    Trace* trace = nullptr;
    Buffer task_stamps, load_stamps;
    std::vector<int32_t> table;  // if it is observed
    const int32_t* placed_table = nullptr;
  };

  void reset(Executable& executable);
  void deliver_trace(PendingRun& run);
  [[noreturn]] void recover(const Fault& fault);

  Machine machine_;
  std::vector<std::string> handlers_;
  Options options_;
  Observer observer_;
  std::deque<PendingRun> runs_;
  std::shared_ptr<std::byte> arena_;  // runs follow one another, so all programs share it
  int64_t arena_bytes_ = 0;
  Buffer aborted_, faults_;
  uint64_t launched_ = 0;
};

}  // namespace vdcores
