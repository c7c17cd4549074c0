#include "runtime/cpu/crew.h"

#include <chrono>
#include <thread>
#include <utility>

namespace vdcores::cpu {
namespace {

using Clock = std::chrono::steady_clock;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

/// Waits about as long as running threads differ over a phase. Yielding that soon could cost a time slice.
bool spin_until_ready(VirtualCore& core) {
  const Clock::time_point give_up = Clock::now() + std::chrono::microseconds(50);
  while (!core.is_ready()) {
    if (Clock::now() > give_up) return false;
    if (!core.prefetch()) relax();
  }
  return true;
}

}  // namespace

Crew::Crew(const Frame& frame, const Handlers& handlers, int cores, std::byte* memory, int64_t core_bytes,
           int threads, bool has_processors)
    : frame_(frame),
      threads_(threads),
      spins_(has_processors && cores <= threads),
      unfinished_(cores),
      working_(threads) {
  for (int core = 0; core < cores; ++core)
    seats_.emplace_back(frame, handlers, core, memory + core * core_bytes);
}

bool Crew::is_over() const { return unfinished_ == 0 || std::atomic_ref(*frame_.aborted).load() != 0; }

bool Crew::take_turn(Seat& seat, Worker& worker) {
  if (seat.taken.load(std::memory_order_relaxed) || seat.taken.exchange(true, std::memory_order_acquire))
    return false;
  VirtualCore& core = seat.core;
  bool ran = false;
  while (!core.has_finished() && (core.is_ready() || (ran && worker.spins && spin_until_ready(core)))) {
    if (std::exchange(worker.is_idle, false)) ++working_;
    core.advance();
    ran = true;
  }
  if (core.has_finished()) {
    --unfinished_;
  } else {
    seat.taken.store(false, std::memory_order_release);
  }
  return ran;
}

void Crew::serve(int thread) {
  constexpr int kFewestPolls = 1000;
  const int cores = static_cast<int>(seats_.size());
  Worker worker{.spins = spins_};
  int64_t polls = 0;
  Clock::time_point deadline;
  while (!is_over()) {
    bool ran = false;
    for (int core = thread; core < cores; core += threads_) ran |= take_turn(seats_[core], worker);
    if (!ran) {
      // Spinning for a thread that is away would be in vain.
      worker.spins = false;
      for (int step = 1; step <= cores; ++step) ran |= take_turn(seats_[(thread + step) % cores], worker);
      worker.spins = spins_ && !ran;
    }
    if (ran) {
      polls = 0;
      continue;
    }
    // A task can take seconds here, so the deadline runs only while no thread at all is at work.
    if (!std::exchange(worker.is_idle, true)) --working_;
    if (working_ > 0) polls = 0;
    if (polls++ == 0) deadline = Clock::now() + std::chrono::microseconds(frame_.deadline_us);
    if (polls > kFewestPolls && Clock::now() > deadline && std::atomic_ref(*frame_.aborted).exchange(1) == 0)
      deadlocked_ = true;
    std::this_thread::yield();
  }
}

void Crew::report_deadlock() {
  if (!deadlocked_) return;
  for (Seat& seat : seats_)
    if (!seat.core.has_finished() && !seat.core.is_ready()) {
      *frame_.fault = seat.core.obstacle();
      return;
    }
}

}  // namespace vdcores::cpu
