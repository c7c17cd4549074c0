// The state of one launch, and the scheduler that the instructions call into.
#pragma once

#include <fmt/format.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <limits>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "emulator_runtime/fiber.h"
#include "emulator_runtime/simt.h"
#include "runtime/cuda/ptx/ptx.h"

namespace vdcores::emulator {

using ptx::kWarpSize;

constexpr uint32_t kAllLanes = 0xFFFFFFFFU;
constexpr uint64_t kNever = std::numeric_limits<uint64_t>::max();
constexpr int kPoison = 0xFF;
constexpr int kNamedBarriers = 16;

/// SplitMix64. Unlike the standard distributions, it draws the same numbers on every platform.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint32_t below(uint32_t limit) {
    uint64_t mixed = state_ += 0x9E3779B97F4A7C15U;
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9U;
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EBU;
    return static_cast<uint32_t>((mixed >> 32) * limit >> 32);
  }
  bool one_in(uint32_t odds) { return below(odds) == 0; }

 private:
  uint64_t state_;
};

struct Block;
struct Warp;

struct Thread {
  Fiber fiber;
  Warp* warp = nullptr;
  int index = 0;
  uint64_t wake_at = 0;
  const void* wake_on = nullptr;
  uint64_t async_copies_land_at = 0;

  [[nodiscard]] int lane() const { return index & (kWarpSize - 1); }
  [[nodiscard]] uint32_t bit() const { return 1U << lane(); }
};

struct Warp {
  Block* block = nullptr;
  Thread* lanes = nullptr;

  // Sets of lanes. A lane in none of them has exited.
  uint32_t ready = kAllLanes;
  uint32_t yielded = 0;  // until the warp's next turn
  uint32_t asleep = 0;
  uint32_t meeting = 0;  // in `collective`

  uint64_t wake_at = kNever;  // no lane's is earlier
  uint64_t stalled_until = 0;
  const char* collective = nullptr;
  std::array<void*, kWarpSize> operands{};
};

struct NamedBarrier {
  int threads = 0;
  const char* collective = nullptr;
  std::vector<Warp*> waiting;
};

/// What a `ptx::Barrier` stands for.
struct MemoryBarrier {
  const ptx::Barrier* address = nullptr;
  int arrivals = 0;
  int arrivals_due = 0;
  int holds = 0;
  int64_t bytes_due = 0;
  uint32_t phase = 0;
};

struct Block {
  struct alignas(128) Line {
    std::array<std::byte, 128> bytes;
  };

  int index = 0;
  int live_threads = 0;
  int copies_in_flight = 0;
  size_t warps_met = 0;  // in `sync_partners`
  std::span<Warp> warps;
  std::vector<Line> storage;
  std::span<std::byte> shared;
  std::array<NamedBarrier, kNamedBarriers> named_barriers;
  std::vector<MemoryBarrier> memory_barriers;
};

/// The operands that the lanes of a warp brought to a collective.
template <class Operands>
struct Lanes {
  const Warp& warp;

  Operands& operator[](int lane) const { return *static_cast<Operands*>(warp.operands[lane]); }
};

/// Time passes in rounds. In each, the warps that can run take one turn, in a random order. In a turn
/// the lanes run one at a time, in a random order, until all wait or a few collectives are done.
class Gpu {
 public:
  Gpu(const Grid& grid, const std::function<void()>& kernel);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  void run();

  /// The launch in progress on this OS thread.
  static Gpu& current() {
    if (current_ == nullptr) fail_outside_launch();
    return *current_;
  }

  Thread& thread() { return *thread_; }
  Block& block() { return *thread_->warp->block; }
  /// The other block of the current one's cluster, which must still be running.
  Block& partner(const char* what) {
    const size_t index = block().index ^ 1;
    if (index >= blocks_.size() || blocks_[index].live_threads == 0)
      fail("{}: the block's partner has ended, or there is none", what);
    return blocks_[index];
  }
  Random& random() { return random_; }
  [[nodiscard]] uint64_t now() const { return now_; }

  /// Lets the other warps run.
  void yield();
  /// Follows a write that others may wait for; at times they see it before this thread goes on.
  void signal();
  void note_progress() { idle_rounds_ = 0; }
  /// Returns after `duration_ns`, or once `wake` is called with `wake_on`.
  void sleep(uint64_t duration_ns, const void* wake_on = nullptr);
  static void wake(Block& block, const void* wake_on);
  /// Calls `event` between turns. Events for one time keep their order.
  void at(uint64_t time, std::function<void()> event) { events_.emplace(time, std::move(event)); }

  /// Waits until the whole warp is in the collective `name`. The last lane then calls `finish`, which
  /// must see to it that the warp is released. Names are compared by address.
  template <class Operands, class Finish>
  void gather(const char* name, Operands& operands, Finish finish) {
    Warp& warp = *thread_->warp;
    if (warp.meeting != 0 && warp.collective != name) {
      fail("calls {}, while other lanes of its warp are in {}", name, warp.collective);
    }
    warp.collective = name;
    warp.operands[thread_->lane()] = &operands;
    warp.meeting |= thread_->bit();
    if (warp.meeting == kAllLanes) {
      finish(warp);
      --collectives_left_;
    }
    suspend();
  }
  static void release(Warp& warp) { warp.ready = std::exchange(warp.meeting, 0); }

  /// A collective that involves no other warp: `compute` runs once, on every lane's operands.
  template <class Operands, class Compute>
  void meet(const char* name, Operands& operands, Compute compute) {
    gather(name, operands, [&](Warp& warp) {
      compute(Lanes<Operands>{warp});
      release(warp);
    });
  }

  void check_shared(const char* what, const void* address, size_t bytes, size_t alignment) {
    const std::span shared = block().shared;
    const uintptr_t offset = shared_offset(address);
    if (offset > shared.size() || bytes > shared.size() - offset) {
      fail("{}: {} bytes at offset {} are outside the block's {} bytes of shared memory", what, bytes,
           static_cast<intptr_t>(offset), shared.size());
    }
    if (offset % alignment != 0) {
      fail("{}: shared offset {} is not aligned to {} bytes", what, offset, alignment);
    }
  }

  void check_global(const char* what, const void* address, size_t alignment) {
    if (address == nullptr || shared_offset(address) < block().shared.size()) {
      fail("{}: {} is not in global memory", what, address);
    }
    if (reinterpret_cast<uintptr_t>(address) % alignment != 0) {
      fail("{}: global address {} is not aligned to {} bytes", what, address, alignment);
    }
  }

  /// Ends the launch with an error that names the seed, and the thread if one is running.
  template <class... Args>
  [[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) const {
    fail_with(fmt::format(message, std::forward<Args>(args)...));
  }

 private:
  [[noreturn]] static void fail_outside_launch();
  [[noreturn]] void fail_with(const std::string& message) const;
  [[noreturn]] void fail_blocked() const;

  uintptr_t shared_offset(const void* address) {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(block().shared.data());
  }

  static void thread_main();
  void run_round();
  void run_turn(Warp& warp);
  void advance_time();
  Fiber& take_ready_lane(Warp& warp);
  void suspend();

  static inline thread_local Gpu* current_ = nullptr;

  Grid grid_;
  const std::function<void()>& kernel_;
  Random random_;
  std::vector<Block> blocks_;
  std::vector<Warp> warps_;
  std::vector<Thread> threads_;
  std::vector<Warp*> round_;
  std::multimap<uint64_t, std::function<void()>> events_;
  Fiber scheduler_;
  Thread* thread_ = nullptr;
  int collectives_left_ = 0;  // in this turn
  int live_blocks_;
  uint64_t now_ = 0;
  uint64_t idle_rounds_ = 0;
  std::exception_ptr error_;
};

}  // namespace vdcores::emulator
