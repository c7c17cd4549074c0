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
constexpr int kBlockBarrier = 0, kComputeBarrier = 1;

/// The loads that a warp of the small flow fetches at once, and that the bulk flow does.
constexpr int kLoadWindow = 3, kBulkWindow = 2;

/// Where a load lands: a ring slot or a held range.
struct Place {
  ptx::Barrier full;
  ptx::Barrier empty;
  /// One more than the lap whose load was last begun. A barrier's parity tells a lap only from its
  /// neighbours, and a warp that skips chunks can be two away.
  uint32_t begun;
};
constexpr int kFirstHeldPlace = kFlows * kMaxSlots;
constexpr int kPlaces = kFirstHeldPlace + kHeldBarriers;

/// A position in a ring.
struct alignas(16) Cursor {
  uint32_t slot;
  uint32_t lap;
  uint32_t slots;
  uint16_t first_unit, slot_units;  // the ring's place in shared memory

  VD_DEVICE static Cursor start_of(const Frame& frame, Flow flow) {
    RingFrame ring = frame.rings[static_cast<int>(flow)];
    if (const code::CoreIndex& core = frame.cores[ptx::block_index()]; flow == Flow::kBulk)
      ring.slots = core.bulk_slots, ring.slot_bytes = core.bulk_slot_bytes;
    return {0, 0, ring.slots, static_cast<uint16_t>(ring.offset / kUnitBytes),
            static_cast<uint16_t>(ring.slot_bytes / kUnitBytes)};
  }
  VD_DEVICE std::byte* data() const {
    return ptx::shared_memory() + (first_unit + slot * slot_units) * kUnitBytes;
  }
  VD_DEVICE uint32_t parity() const { return lap & 1; }
  /// By up to a lap.
  VD_DEVICE void step(uint32_t steps = 1) {
    const bool wraps = (slot += steps) >= slots;
    slot -= wraps ? slots : 0;
    lap += wraps ? 1 : 0;
  }
  VD_DEVICE void advance(uint32_t steps) {
    VD_NO_UNROLL
    for (slot += steps; slot >= slots; slot -= slots) ++lap;
  }
};

struct Control {
  code::Task tasks[2];
  code::Load small_loads[kSmallWarps][kLoadWindow];
  code::Load bulk_loads[2 * kBulkWindow];
  Cursor cursors[kComputeWarps][kFlows];  // where each warp's next chunks begin
  float partials[kComputeWarps];
  Bases bases;
  Place places[kPlaces];
  ptx::Barrier task_fetched;
  ptx::Barrier bulk_loads_fetched;
  ptx::Barrier partner_has_left;
  code::Extent task_extent;
  uint32_t small_loads_begun;
  uint32_t tasks_done;
  uint32_t aborted;
  uint32_t
      lists_left[kMemoryWarps];    // one more than the last load whose local list a warp has read to its end
  uint32_t waited_ns[1 + kFlows];  // by the running task, when traced: for held ranges, for each flow
};
static_assert(sizeof(Control) <= code::kControlBytes && code::kControlBytes % 128 == 0);

VD_DEVICE Control& control() { return *reinterpret_cast<Control*>(ptx::shared_memory()); }
/// Tells that the partner's slot of the small ring is free. Held ranges have no use for this barrier.
VD_DEVICE ptx::Barrier& partner_has_room(uint32_t slot) {
  static_assert(kMaxSlots <= kHeldBarriers);
  return control().places[kFirstHeldPlace + slot].empty;
}
VD_DEVICE int lane_index() { return ptx::thread_index() & (ptx::kWarpSize - 1); }
VD_DEVICE bool is_aborted() { return ptx::load_shared_relaxed(&control().aborted) != 0; }

/// A whole warp arrives as one, once the asynchronous copies that its lanes have started have landed.
VD_DEVICE void arrive_after_copies(ptx::Barrier* barrier) {
  ptx::async_copy_hold(barrier);
  ptx::sync_warp();
  if (lane_index() == 0) ptx::barrier_arrive(barrier);
}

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
    constexpr uint32_t kPollsPerLook = 64, kFewestPolls = 256, kQuietUs = 200;
    if (++polls_ % kPollsPerLook != 0) [[likely]]
      return true;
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
