#include "runtime/cpu/cpu_backend.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <numeric>
#include <thread>
#include <utility>

#include "base/require.h"
#include "runtime/cpu/thread_pool.h"
#include "runtime/cpu/virtual_core.h"
#include "runtime/host_backend.h"

namespace vdcores::cpu {
namespace {

using Clock = std::chrono::steady_clock;

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(Handlers handlers, int threads, Machine machine)
      : HostBackend(std::move(machine), {handlers.names}), handlers_(std::move(handlers)), pool_(threads) {}
  ~CpuBackend() override { shut_down(); }

  std::string description() const override {
    return fmt::format("cpu ({} thread{})", pool_.size(), pool_.size() == 1 ? "" : "s");
  }
  bool is_gpu() const override { return false; }
  double read_roof_ms(int64_t bytes) override;

 private:
  void execute(int set, int cores, const Frame& frame) override;
  void serve(std::vector<VirtualCore>& cores, const Frame& frame);
  bool await_any(std::vector<VirtualCore>& cores, const Frame& frame);

  Handlers handlers_;
  ThreadPool pool_;
  Buffer memory_;  // every core's held ranges and scratch
  int64_t memory_bytes_ = 0;
  std::atomic<int> working_ = 0;  // threads that are not waiting
};

void CpuBackend::execute(int /*set*/, int cores, const Frame& frame) {
  const int64_t core_bytes = round_up<int64_t>(frame.shared_bytes - frame.held_offset, 128);
  if (!memory_ || core_bytes * cores > memory_bytes_) memory_ = allocate(memory_bytes_ = core_bytes * cores);
  working_ = pool_.size();
  pool_.run([&](int thread) {
    std::vector<VirtualCore> mine;
    for (int core = thread; core < cores; core += pool_.size())
      mine.emplace_back(frame, handlers_, core, memory_.get() + core * core_bytes);
    serve(mine, frame);
    --working_;
  });
}

void CpuBackend::serve(std::vector<VirtualCore>& cores, const Frame& frame) {
  std::atomic_ref aborted(*frame.aborted);
  while (aborted.load(std::memory_order_relaxed) == 0 &&
         !std::ranges::all_of(cores, &VirtualCore::has_finished)) {
    for (VirtualCore& core : cores)
      while (core.is_ready()) core.advance();
    const auto waiting = std::ranges::find_if_not(cores, &VirtualCore::has_finished);
    if (waiting != cores.end() && !await_any(cores, frame) && aborted.exchange(1) == 0)
      *frame.fault = waiting->obstacle();
  }
}

// A task can take seconds here, so the deadline runs only while no thread at all is at work.
bool CpuBackend::await_any(std::vector<VirtualCore>& cores, const Frame& frame) {
  constexpr int kSpins = 200, kFewestPolls = 1000;
  const auto any_ready = [&] { return std::ranges::any_of(cores, &VirtualCore::is_ready); };
  for (int spin = 0; spin < kSpins; ++spin)
    if (any_ready()) return true;

  --working_;
  bool ready = false;
  Clock::time_point deadline;
  for (int64_t polls = 0; !(ready = any_ready()) && std::atomic_ref(*frame.aborted).load() == 0; ++polls) {
    if (working_ > 0) polls = 0;
    if (polls == 0) deadline = Clock::now() + std::chrono::microseconds(frame.deadline_us);
    if (polls > kFewestPolls && Clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  ++working_;
  return ready;
}

double CpuBackend::read_roof_ms(int64_t bytes) {
  constexpr int kRepeats = 5;
  const Buffer buffer = allocate(bytes);
  fill(buffer.get(), 1, bytes);
  const auto* words = reinterpret_cast<const uint64_t*>(buffer.get());
  const int64_t share = bytes / 8 / pool_.size();
  std::atomic<uint64_t> total = 0;  // keeps the reads from being optimised away
  double best = INFINITY;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    const Clock::time_point start = Clock::now();
    pool_.run(
        [&](int thread) { total += std::reduce(words + thread * share, words + (thread + 1) * share); });
    best = std::min(best, std::chrono::duration<double, std::milli>(Clock::now() - start).count());
  }
  return best;
}

}  // namespace

std::unique_ptr<Backend> make_backend(Handlers handlers, int threads,
                                      const std::optional<Machine>& imitated) {
  const int count = threads > 0 ? threads : available_threads();
  return std::make_unique<CpuBackend>(std::move(handlers), count, imitated.value_or(Machine::cpu(count)));
}

}  // namespace vdcores::cpu
