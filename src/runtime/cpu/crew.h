#pragma once

#include <atomic>
#include <deque>

#include "runtime/cpu/virtual_core.h"

namespace vdcores::cpu {

/// One run of a program's virtual cores on some threads. A thread keeps to its own cores while it can, and
/// stands in for a thread that the system has put aside, so a crowded host slows a run only by its share.
class Crew {
 public:
  /// Core `i` has the `core_bytes` at `memory + i * core_bytes`. Threads spin only if `has_processors`.
  Crew(const Frame& frame, const Handlers& handlers, int cores, std::byte* memory, int64_t core_bytes,
       int threads, bool has_processors);

  /// Returns when all cores have finished or the run is aborted. Every thread calls it once.
  void serve(int thread);
  /// Afterwards: writes the frame's fault, if the cores waited for each other past the deadline.
  void report_deadlock();

 private:
  /// Two cache lines, which are fetched as a pair.
  static constexpr int kApart = 128;

  struct alignas(kApart) Seat {
    Seat(const Frame& frame, const Handlers& handlers, int index, std::byte* memory)
        : core(frame, handlers, index, memory) {}

    VirtualCore core;
    alignas(kApart) std::atomic<bool> taken = false;  // for good, once the core has finished
  };

  struct Worker {
    bool is_idle = false;
    bool spins = false;
  };

  /// Runs a core as far as it can go, unless another thread has it. Returns whether it ran a task.
  bool take_turn(Seat& seat, Worker& worker);
  bool is_over() const;

  const Frame& frame_;
  const int threads_;
  const bool spins_;
  std::deque<Seat> seats_;
  alignas(kApart) std::atomic<int> unfinished_;
  std::atomic<int> working_;  // threads that are not idle
  std::atomic<bool> deadlocked_ = false;
};

}  // namespace vdcores::cpu
