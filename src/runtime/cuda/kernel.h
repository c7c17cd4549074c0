// The persistent kernel. It is compiled for the handlers that a program calls.
//
// Eight warps of each SM are its compute core, and four its memory core. A load starts as soon as its
// data exists and it has a place, whatever the compute core is doing. One warp issues an instruction
// every five cycles or so, and a chunk arrives every thousand, so each loop here counts its instructions.
#pragma once

#include "isa/registers.h"
#include "runtime/cuda/bulk_flow.h"
#include "runtime/cuda/compute_core.h"
#include "runtime/cuda/ptx/warpgroup.h"
#include "runtime/cuda/small_flow.h"

namespace vdcores::gpu {

VD_DEVICE void set_up_control(const Frame& frame, int warp) {
  Control& shared = control();
  const int thread = ptx::thread_index();
  // The lanes of a warp would set up barriers one after another.
  if (lane_index() == 0) {
    VD_UNROLL
    for (int place = warp; place < kPlaces; place += kThreads / ptx::kWarpSize) {
      ptx::barrier_init(&shared.places[place].full, 1);
      ptx::barrier_init(&shared.places[place].empty, place < kFirstHeldPlace ? kComputeWarps : 1);
      shared.places[place].begun = 0;
    }
  }
  if (thread < kComputeWarps * kFlows)
    shared.cursors[thread / kFlows][thread % kFlows] =
        Cursor::start_of(frame, static_cast<Flow>(thread % kFlows));
  if (thread < code::kBases)
    shared.bases.of[thread] =
        thread == code::kHeldMemory ? ptx::shared_memory() + frame.held_offset : frame.bases.of[thread];
  if (thread == 0) {
    shared.bases.to_next_polled = frame.bases.to_next_polled;
    ptx::barrier_init(&shared.task_fetched, 1);
    ptx::barrier_init(&shared.bulk_loads_fetched, 1);
    ptx::barrier_init(&shared.partner_has_left, kMemoryWarps);
    shared.task_extent = frame.cores[ptx::block_index()].tasks;
    shared.small_loads_begun = 0;
    shared.tasks_done = 0;
    shared.aborted = 0;
    for (uint32_t& left : shared.lists_left) left = 0;
  }
  ptx::fence_async_shared();
}

template <class... Handler>
constexpr RegisterShares shares_of_all(TypeList<Handler...> /*handlers*/) {
  RegisterShares all;
  const auto meet = [&](RegisterShares one) {
    all = {greater(all.compute, one.compute), lesser(all.poll_depth, one.poll_depth)};
  };
  (meet(shares_of<Handler>()), ...);
  return all;
}

template <class... Port>
constexpr bool has_local_table(TypeList<Port...> /*ports*/) {
  return (std::is_same_v<Port, LocalTable> || ...);
}

template <class... Handler>
constexpr bool has_local_tables(TypeList<Handler...> /*handlers*/) {
  return (has_local_table(PortsOf<Handler, Core>{}) || ...);
}

template <class... Port>
constexpr bool has_paired_stream(TypeList<Port...> /*ports*/) {
  return (requires { Port::kMayBePaired; } || ...);
}

template <class... Handler>
constexpr bool has_paired_streams(TypeList<Handler...> /*handlers*/) {
  return (has_paired_stream(PortsOf<Handler, Core>{}) || ...);
}

/// A kernel passes constants for the flags. Even asking whether a run is traced costs 1 to 3%.
template <class Handlers>
VD_DEVICE void run_block(const Frame& frame, bool may_trace, bool bulk_copies) {
  // Where the card allows it, the memory core passes some of its registers to the compute core.
  constexpr RegisterShares kShares = shares_of_all(Handlers{});
  constexpr int kMemoryRegisters = 3 * 168 - 2 * kShares.compute;
  const bool follows_fault = ptx::thread_index() == 0 && ptx::load_relaxed(frame.aborted) != 0;
  const int warp = Core::uniform_warp();
  set_up_control(frame, warp);
  constexpr bool kLocalTables = has_local_tables(Handlers{}), kPairs = has_paired_streams(Handlers{});
  const bool has_partner = kPairs && frame.has_pairs;
  if (has_partner) ptx::sync_partners();
  if (ptx::sync_threads_any(kBlockBarrier, kThreads, follows_fault)) {
    if (has_partner && warp >= kComputeWarps && lane_index() == 0) leave_partner();
    return;
  }

  if (warp < kComputeWarps) {
    ptx::warpgroup_take_registers<kShares.compute>();
    Core(frame, may_trace).run<Handlers>();
    return;
  }
  ptx::warpgroup_give_registers<kMemoryRegisters>();
  // With the fewest registers, a prefetcher would spill. It would gain under 2% beside wide products.
  constexpr bool kHasFewest = ptx::kWarpgroupsPassRegisters && kMemoryRegisters <= 72;
  const FlowFeatures features{may_trace, kLocalTables, kPairs, !kHasFewest};
  if (warp < kComputeWarps + kSmallWarps) {
    SmallFlow<kShares.poll_depth>(frame, features, bulk_copies, warp - kComputeWarps).run();
    if (has_partner && lane_index() == 0) leave_partner();
  } else if (!bulk_copies) {
    BulkFlow<Copies::kByLanes>(frame, features).run();
  } else if (ptx::elect_one()) {  // the other lanes leave: waiting, they would take turns with this one
    BulkFlow<Copies::kBulk>(frame, features).run();
    if (has_partner) leave_partner();
  }
}

}  // namespace vdcores::gpu
