#include "runtime/cpu/cpu_backend.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/require.h"
#include "runtime/cpu/crew.h"
#include "runtime/cpu/processors.h"
#include "runtime/cpu/thread_pool.h"
#include "runtime/host_backend.h"

namespace vdcores::cpu {
namespace {

using Clock = std::chrono::steady_clock;

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(Handlers handlers, int threads, Machine machine)
      : HostBackend(std::move(machine), handlers.names), handlers_(std::move(handlers)), pool_(threads) {}
  ~CpuBackend() override { shut_down(); }

  std::string description() const override {
    return fmt::format("cpu ({} thread{})", pool_.size(), pool_.size() == 1 ? "" : "s");
  }
  bool is_gpu() const override { return false; }
  double read_roof_ms(int64_t bytes) override;

 private:
  void execute(int cores, const Frame& frame) override;

  Handlers handlers_;
  ThreadPool pool_;
  bool has_processors_ = pool_.size() <= available_threads();
  Buffer memory_;  // every core's held ranges and scratch
  int64_t memory_bytes_ = 0;
};

void CpuBackend::execute(int cores, const Frame& frame) {
  const int64_t core_bytes = round_up<int64_t>(frame.shared_bytes - frame.held_offset, 128);
  if (!memory_ || core_bytes * cores > memory_bytes_) {
    memory_ = allocate(core_bytes * cores);
    memory_bytes_ = core_bytes * cores;
  }
  Crew crew(frame, handlers_, cores, memory_.get(), core_bytes, pool_.size(), has_processors_);
  pool_.run([&](int thread) { crew.serve(thread); });
  crew.report_deadlock();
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
  const int count = threads > 0 ? threads : default_threads();
  return std::make_unique<CpuBackend>(std::move(handlers), count, imitated.value_or(Machine::cpu(count)));
}

}  // namespace vdcores::cpu
