#pragma once

#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

namespace vdcores::cpu {

/// Runs one function on all of its threads, the caller's among them.
class ThreadPool {
 public:
  /// Throws `InputError` if the system cannot start that many.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(workers_.size()) + 1; }

  /// Calls `job(thread)` once on each thread, and returns when all have. `job` must not throw. Throws
  /// `DeviceError` in a process that was forked from the pool's.
  void run(const std::function<void(int)>& job);

 private:
  void serve(int thread);
  void join_workers();
  bool lost_its_workers() const { return !workers_.empty() && getpid() != process_; }

  pid_t process_ = getpid();
  const std::function<void(int)>* job_ = nullptr;  // none tells the workers to leave
  std::atomic<uint32_t> round_ = 0;
  std::atomic<uint32_t> busy_ = 0;
  std::vector<std::thread> workers_;
};

}  // namespace vdcores::cpu
