// Turns a list of handlers into machine code for one architecture. It needs no GPU.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/cuda/host/kernel_cache.h"
#include "runtime/kernel_spec.h"

namespace vdcores::gpu {

/// What the assembler says of a kernel.
struct KernelUsage {
  int registers = 0;  // of a thread at launch; 0 for PTX, which the driver assembles
  /// Shared memory takes most of L1, so each use of these is a trip to L2.
  int stack_bytes = 0, spill_bytes = 0;
  /// Where ptxas cannot prove that a wgmma's registers are left alone, it waits for each one.
  bool serializes_wgmma = false;

  static KernelUsage of(const CompiledCode& code);
};

class KernelCompiler {
 public:
  static constexpr auto kEntry = "virtual_cores", kJobEntry = "for_each";
  struct Target {
    int architecture = 0;
    bool as_ptx = false;  // for a card that is newer than the architecture
  };

  KernelCompiler(const Nvrtc& nvrtc, Target target, Handlers handlers, KernelCache cache = KernelCache());
  KernelCompiler(const KernelCompiler&) = delete;
  KernelCompiler& operator=(const KernelCompiler&) = delete;
  /// Cancels what has not ended.
  ~KernelCompiler();

  /// Of the persistent kernel, whose function is `kEntry`. It numbers the handlers in the order of `spec`.
  std::string source_of(const KernelSpec& spec) const;
  /// Its function is `kJobEntry`, and takes the job and a count.
  static std::string source_of(const JobSpec& spec);

  /// Takes the code from the cache, or starts to compile it on a thread of its own. Any thread may call this.
  /// What is urgent does not wait for an idle processor.
  std::shared_future<CompiledCode> begin(const std::string& source, bool is_urgent = false);
  /// Whether `finish` has anything to wait for.
  bool is_busy();
  /// Waits for all that has been begun, and throws the first error. Only those that the cache lacked count.
  void finish(const std::function<void(int done, int total)>& progress = {});

  /// Why the cache could not be written, once; else empty.
  std::string take_cache_problem();

 private:
  CompiledCode compile(const std::string& source, const std::string& key, bool is_urgent);

  Nvrtc nvrtc_;
  Handlers handlers_;
  KernelCache cache_;
  std::vector<SourceFile> headers_;
  std::vector<std::string> options_;
  std::string setting_;  // a digest of all that decides the code, but for the source
  std::atomic<bool> cancelled_ = false;
  std::mutex mutex_;  // guards all that follows
  std::condition_variable has_processor_;
  int idle_processors_;
  std::string cache_problem_;
  bool has_met_cache_problem_ = false;
  std::map<std::string, std::shared_future<CompiledCode>> kernels_;  // by source
  std::vector<std::shared_future<CompiledCode>> compiling_;
};

}  // namespace vdcores::gpu
