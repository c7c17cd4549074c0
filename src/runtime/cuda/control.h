// What the warps of one SM share, and how they wait for each other.
#pragma once

#include "runtime/cuda/ptx/ptx.h"
#include "runtime/frame.h"

namespace vdcores::gpu {

// Twelve warps leave each thread 168 registers.
constexpr int kComputeWarps = 8;
constexpr int kSmallWarps = 3;
constexpr int kMemoryWarps = kSmallWarps + 1;
constexpr int kComputeThreads = kComputeWarps * ptx::kWarpSize;
constexpr int kThreads = (kComputeWarps + kMemoryWarps) * ptx::kWarpSize;
constexpr int kBlockBarrier = 0, kComputeBarrier = 1, kMemoryBarrier = 2;
// Where the card allows it, the memory core passes some of its registers on.
constexpr int kComputeRegisters = 192, kMemoryRegisters = 120;

/// One warp fetches this many loads at once.
constexpr int kLoadWindow = ptx::kWarpSize * sizeof(ptx::Quad) / sizeof(code::Load);

/// A place into which loads land is a ring slot or a held range. These count them.
constexpr int kFirstHeldPlace = kFlows * kMaxSlots;
constexpr int kPlaces = kFirstHeldPlace + kHeldBarriers;

/// A position in a ring.
struct alignas(8) Cursor {
  uint32_t slot = 0;
  uint32_t lap = 0;

  VD_DEVICE void advance(uint32_t steps, uint32_t slots) {
    VD_NO_UNROLL
    for (slot += steps; slot >= slots; slot -= slots) ++lap;
  }
};

struct Control {
  code::Task tasks[2];
  code::Load loads[kMemoryWarps][kLoadWindow];
  Bases bases;
  Cursor cursors[kComputeWarps][kFlows];  // where each warp's next chunks begin
  ptx::Barrier full[kPlaces];
  ptx::Barrier empty[kFirstHeldPlace];
  /// One more than the lap whose load was last begun. A barrier's parity tells a lap only from its
  /// neighbours, and a warp that skips chunks can be two away.
  uint32_t begun[kPlaces];
  uint32_t small_loads_begun[kSmallWarps];
  uint32_t tasks_done;
  uint32_t aborted;
  uint32_t waited_ns[1 + kFlows];  // by the running task, when traced: for held ranges, for each flow
  float partials[kComputeWarps];
};
static_assert(sizeof(Control) <= code::kControlBytes && code::kControlBytes % 128 == 0);

VD_DEVICE Control& control() { return *reinterpret_cast<Control*>(ptx::shared_memory()); }
VD_DEVICE int lane_index() { return ptx::thread_index() & (ptx::kWarpSize - 1); }
VD_DEVICE bool is_aborted() { return ptx::load_shared_relaxed(&control().aborted) != 0; }

/// Names a micro-op in a `Fault`.
struct Waiter {
  int32_t flow;
  uint32_t index;
};

/// Bounds a wait. Past the deadline it raises the run's abort word, on which every wait on every SM
/// gives up. A trap would be simpler, but spoils the CUDA context for the life of the process.
class Patience {
 public:
  /// Counts one failed poll, and returns whether to go on.
  VD_DEVICE bool lasts(const Frame& frame, Waiter waiter, WaitCause cause) {
    // A debugger or a shared card can stop the polls and not the clock, so both must have run on.
    constexpr uint32_t kPollsPerLook = 16, kFewestPolls = 256, kQuietUs = 200;
    if (++polls_ % kPollsPerLook != 0) return true;
    if (is_aborted()) return false;
    const auto now_us = static_cast<uint32_t>(ptx::global_time_ns() >> 10);
    if (polls_ == kPollsPerLook) since_us_ = now_us;
    const uint32_t waited_us = now_us - since_us_;
    if (waited_us < kQuietUs) return true;
    if (ptx::load_relaxed(frame.aborted) == 0) {
      if (polls_ < kFewestPolls || waited_us < frame.deadline_us << (crosses_cores(cause) ? 0 : 1))
        return true;
      if (ptx::compare_and_swap_relaxed(frame.aborted, 0, 1) == 0)
        *frame.fault = {cause, static_cast<uint32_t>(ptx::block_index()), waiter.flow, waiter.index};
    }
    ptx::store_shared_release(&control().aborted, 1);
    return false;
  }

 private:
  uint32_t polls_ = 0;
  uint32_t since_us_ = 0;
};

/// Polls `is_done()`, and returns false if the run was aborted first.
template <class IsDone>
VD_DEVICE bool wait_until(const Frame& frame, Waiter waiter, WaitCause cause, IsDone is_done) {
  VD_NO_UNROLL
  for (Patience patience; !is_done();)
    if (!patience.lasts(frame, waiter, cause)) return false;
  return true;
}

}  // namespace vdcores::gpu
