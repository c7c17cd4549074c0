// The persistent kernel. It runs any program whose handlers are in its list.
#pragma once

#include "runtime/cuda/compute_core.h"
#include "runtime/cuda/memory_core.h"
#include "runtime/cuda/ptx/warpgroup.h"

namespace vdcores::gpu {

VD_DEVICE void set_up_control(const Frame& frame) {
  Control& shared = control();
  const int thread = ptx::thread_index();
  if (thread < kPlaces) {
    ptx::barrier_init(&shared.full[thread], 1);
    shared.begun[thread] = 0;
  }
  if (thread < kFirstHeldPlace) ptx::barrier_init(&shared.empty[thread], kComputeWarps);
  if (thread < kComputeWarps * kFlows) shared.cursors[thread / kFlows][thread % kFlows] = {};
  if (thread < kSmallWarps) shared.small_loads_begun[thread] = 0;
  if (thread < code::kBases)
    shared.bases.of[thread] =
        thread == code::kHeldMemory ? ptx::shared_memory() + frame.held_offset : frame.bases.of[thread];
  if (thread == 0) {
    shared.bases.to_next_polled = frame.bases.to_next_polled;
    shared.tasks_done = 0;
    shared.aborted = 0;
  }
  ptx::fence_async_shared();
}

/// A block must not end while copies into its memory are in flight, as they may be after an abort.
VD_DEVICE void drain_copies() {
  const int place = ptx::thread_index() - kComputeThreads;
  if (place >= kPlaces || control().begun[place] == 0) return;
  VD_NO_UNROLL
  while (!ptx::barrier_try_wait(&control().full[place], (control().begun[place] - 1) & 1)) {
  }
}

template <class Handlers>
VD_DEVICE void run_block(const Frame& frame) {
  const bool follows_fault = ptx::thread_index() == 0 && ptx::load_relaxed(frame.aborted) != 0;
  set_up_control(frame);
  if (ptx::sync_threads_any(kBlockBarrier, kThreads, follows_fault)) return;

  const int warp = Core::warp();
  if (warp < kComputeWarps) {
    ptx::warpgroup_take_registers<kComputeRegisters>();
    Core(frame).run<Handlers>();
    return;
  }
  ptx::warpgroup_give_registers<kMemoryRegisters>();
  if (warp < kComputeWarps + kSmallWarps) {
    SmallFlow(frame, warp - kComputeWarps).run();
  } else {
    BulkFlow(frame).run();
  }
  ptx::sync_warp();
  ptx::sync_threads(kMemoryBarrier, kThreads - kComputeThreads);
  drain_copies();
}

#ifdef __CUDACC__
template <class Handlers>
__global__ void __launch_bounds__(kThreads, 1) virtual_cores(const __grid_constant__ Frame frame) {
  run_block<Handlers>(frame);
}
#endif

}  // namespace vdcores::gpu
