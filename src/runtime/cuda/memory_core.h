// The memory core: one warp for the bulk flow and three for the small flow. A load starts as soon as
// its data exists and it has a place, whatever the compute core is doing.
#pragma once

#include "runtime/cuda/copies.h"

namespace vdcores::gpu {

/// What the two flows have in common. Lane 0 does the waiting, and all lanes copy.
template <Flow Which>
class FlowWarp {
 protected:
  static constexpr int kFlow = static_cast<int>(Which);

  VD_DEVICE FlowWarp(const Frame& frame, int window)
      : frame_(frame),
        extent_(frame.cores[ptx::block_index()].flows[kFlow]),
        window_(control().loads[window]) {}

  /// Calls `execute(load)` for each load while it returns true. Loads are fetched a window ahead.
  template <class Execute>
  VD_DEVICE void each_load(Execute execute) {
    ptx::Quad fetched = fetch(0);
    VD_NO_UNROLL
    for (; index_ < extent_.count; ++index_) {
      if (index_ % kLoadWindow == 0) {
        ptx::sync_warp();
        reinterpret_cast<ptx::Quad*>(window_)[lane_index()] = fetched;
        ptx::sync_warp();
        fetched = fetch(index_ + kLoadWindow);
      }
      if (!execute(window_[index_ % kLoadWindow])) return;
    }
  }

  /// Lane 0 calls `wait()`; all lanes learn whether the run goes on.
  template <class Wait>
  VD_DEVICE static bool together(Wait wait) {
    const bool gave_up = lane_index() == 0 && (!wait() || is_aborted());
    ptx::sync_warp();
    return !ptx::any_lane(gave_up);
  }

  VD_DEVICE bool await_dependencies(const code::Load& load) {
    stamp(&LoadStamp::reached);
    const auto has_turn = [&] {
      if (ptx::load_shared_acquire(&control().tasks_done) >= load.after) return true;
      ptx::sleep_ns(20);
      return false;
    };
    const auto is_written = [&] {
      return counter_reached(frame_, load, ptx::load_acquire(counter_word(frame_, load.counter)));
    };
    if (load.after > 0 && !wait_until(frame_, waiter(), WaitCause::kEarlierTask, has_turn)) return false;
    if (load.link == Link::kCounter && load.counter != acquired_) {
      if (!wait_until(frame_, waiter(), WaitCause::kCounter, is_written)) return false;
      acquired_ = load.counter;
      ptx::fence_async_global();
    }
    // Threads have read or written what a held range replaces. Ring slots are fenced as they are released.
    if (is_held(load)) ptx::fence_async_shared();
    stamp(&LoadStamp::ready);
    return true;
  }

  VD_DEVICE bool slot_is_free() const {
    return ptx::barrier_try_wait(&control().empty[kFlow * kMaxSlots + next_.slot], (next_.lap & 1) ^ 1);
  }

  /// Takes the next slot, or the load's held range, for a chunk.
  VD_DEVICE Transfer claim(const code::Load& load, const Run& run, Chunk chunk) const {
    const bool held = is_held(load);
    const uint32_t place = held ? kFirstHeldPlace + load.barrier : kFlow * kMaxSlots + next_.slot;
    const uint32_t offset =
        held ? frame_.held_offset + load.held_offset : ring().offset + next_.slot * ring().slot_bytes;
    if (lane_index() == 0)
      ptx::store_shared_relaxed(&control().begun[place], (held ? load.parity : next_.lap) + 1);
    return {frame_, load, run, chunk, ptx::shared_memory() + offset, &control().full[place]};
  }

  VD_DEVICE void stamp(uint64_t LoadStamp::* moment) const {
    if (frame_.load_stamps != nullptr && lane_index() == 0)
      frame_.load_stamps[extent_.first + index_].*moment = ptx::global_time_ns();
  }

  VD_DEVICE static bool is_held(const code::Load& load) { return load.barrier != code::kNoBarrier; }
  VD_DEVICE const RingFrame& ring() const { return frame_.rings[kFlow]; }
  VD_DEVICE Waiter waiter() const { return {kFlow, index_}; }

  const Frame& frame_;
  const code::Extent extent_;
  uint32_t index_ = 0;  // of the current load
  Cursor next_;

 private:
  VD_DEVICE ptx::Quad fetch(uint32_t first) const {
    constexpr uint32_t kLanesPerLoad = ptx::kWarpSize / kLoadWindow;
    if (first + lane_index() / kLanesPerLoad >= extent_.count) return {};
    return reinterpret_cast<const ptx::Quad*>(frame_.loads + extent_.first + first)[lane_index()];
  }

  code::Load* window_;
  uint32_t acquired_ = code::kNoCounter;
};

/// Goes on into L2 while the bulk ring is full, at about this SM's share of the bandwidth.
class Prefetcher {
 public:
  /// The flow has issued a chunk.
  VD_DEVICE void follow() { lead_ -= lead_ > 0 ? 1 : 0; }

  /// The flow waits to issue `chunk` of load `index`.
  VD_DEVICE void step(const Frame& frame, code::Extent extent, uint32_t index, Chunk chunk) {
    if (lead_ >= frame.prefetch || static_cast<int32_t>(ptx::clock_cycles() - due_) < 0) return;
    if (lead_ == 0) index_ = index, chunk_ = chunk;
    if (index_ >= extent.count) return;
    const code::Load& load = frame.loads[extent.first + index_];
    const Run run{static_cast<int32_t>(load.first), static_cast<int32_t>(load.segments), 0};
    const bool is_plain = (load.flags & code::Load::kListed) == 0 && load.link == Link::kNone;
    if (!is_plain || load.barrier != code::kNoBarrier || !chunk_.is_within(load, run)) {
      // Counting a step here keeps `lead_` above zero, and so keeps this position.
      lead_ = greater(lead_, 1U);
      ++index_;
      chunk_ = {};
      return;
    }
    VD_NO_UNROLL
    for (uint32_t segment = 0; segment < chunk_.segments(load, run); ++segment)
      ptx::bulk_prefetch_l2(chunk_.source(frame, load, run, segment), chunk_.bytes(load));
    chunk_.advance(load, run);
    ++lead_;
    due_ = ptx::clock_cycles() + frame.prefetch_cycles;
  }

 private:
  uint32_t index_ = 0;
  Chunk chunk_;
  uint32_t lead_ = 0;  // chunks ahead of the flow
  uint32_t due_ = ptx::clock_cycles();
};

class BulkFlow : FlowWarp<Flow::kBulk> {
 public:
  VD_DEVICE explicit BulkFlow(const Frame& frame) : FlowWarp(frame, kSmallWarps) {}

  VD_DEVICE void run() {
    each_load([&](const code::Load& load) {
      const bool goes_on = together([&] { return await_dependencies(load); }) &&
                           each_run(frame_, load, [&](const Run& run) { return issue(load, run); });
      stamp(&LoadStamp::issued);
      return goes_on;
    });
  }

 private:
  VD_DEVICE bool issue(const code::Load& load, const Run& run) {
    VD_NO_UNROLL
    for (Chunk chunk; chunk.is_within(load, run); chunk.advance(load, run)) {
      if (!is_held(load) && !together([&] { return await_room(load, chunk); })) return false;
      claim(load, run, chunk).copy_asynchronously();
      if (!is_held(load)) next_.advance(1, ring().slots);
    }
    return true;
  }

  // Whatever is in flight delays every poll, so running ahead gets a shallower queue.
  VD_DEVICE uint32_t most_in_flight(const code::Load& load) const {
    uint32_t begun = 0;
    VD_UNROLL
    for (const uint32_t& by_warp : control().small_loads_begun)
      begun = greater(begun, ptx::load_shared_relaxed(&by_warp));
    return begun >= load.urgent_at ? frame_.urgent_in_flight : frame_.ahead_in_flight;
  }

  VD_DEVICE bool await_room(const code::Load& load, Chunk chunk) {
    const auto queue_has_room = [&] {
      if (in_flight_ < most_in_flight(load)) return true;
      if (in_flight_ == 0 || !ptx::barrier_test(&control().full[landed_.slot], landed_.lap & 1)) return false;
      landed_.advance(1, ring().slots);
      return --in_flight_ < most_in_flight(load);
    };
    const auto ring_has_room = [&] {
      if (frame_.prefetch == 0) return slot_is_free();
      if (ptx::barrier_test(&control().empty[next_.slot], (next_.lap & 1) ^ 1)) return true;
      prefetcher_.step(frame_, extent_, index_, chunk);
      return false;
    };
    const bool has_room = wait_until(frame_, waiter(), WaitCause::kSlot, queue_has_room) &&
                          wait_until(frame_, waiter(), WaitCause::kSlot, ring_has_room);
    ++in_flight_;
    prefetcher_.follow();
    return has_room;
  }

  // Lane 0's alone.
  Cursor landed_;
  uint32_t in_flight_ = 0;
  Prefetcher prefetcher_;
};

/// Every warp walks the whole flow, and serves the slots and held barriers that are its own.
class SmallFlow : FlowWarp<Flow::kSmall> {
 public:
  VD_DEVICE SmallFlow(const Frame& frame, int warp) : FlowWarp(frame, warp), warp_(warp) {}

  VD_DEVICE void run() {
    each_load([&](const code::Load& load) {
      has_waited_ = false;
      bool is_empty = true;
      const bool goes_on = each_run(frame_, load, [&](const Run& run) {
        is_empty = is_empty && run.count == 0;
        return issue(load, run);
      });
      if (is_empty) mark_begun();
      return goes_on;
    });
  }

 private:
  VD_DEVICE bool issue(const code::Load& load, const Run& run) {
    VD_NO_UNROLL
    for (Chunk chunk; chunk.is_within(load, run); chunk.advance(load, run)) {
      const uint32_t place = is_held(load) ? load.barrier : next_.slot;
      if (place % kSmallWarps == warp_ && !serve(load, run, chunk)) return false;
      if (!is_held(load)) next_.advance(1, ring().slots);
    }
    return true;
  }

  VD_DEVICE bool serve(const code::Load& load, const Run& run, Chunk chunk) {
    const bool goes_on = together([&] {
      return (has_waited_ || await_dependencies(load)) &&
             (is_held(load) ||
              wait_until(frame_, waiter(), WaitCause::kSlot, [&] { return slot_is_free(); }));
    });
    if (!goes_on) return false;
    has_waited_ = true;
    const Transfer transfer = claim(load, run, chunk);
    if (load.link == Link::kPolled || load.row_shift != 0) {
      transfer.copy_by_threads(waiter());
    } else {
      transfer.copy_asynchronously();
    }
    mark_begun();
    stamp(&LoadStamp::issued);
    return true;
  }

  VD_DEVICE void mark_begun() const {
    if (lane_index() == 0) ptx::store_shared_relaxed(&control().small_loads_begun[warp_], index_ + 1);
  }

  uint32_t warp_;
  bool has_waited_ = false;  // for the current load's dependencies
};

}  // namespace vdcores::gpu
