// What the small kernels in these tests share.
#pragma once

#include <cstddef>
#include <cstdint>

#include "emulator_runtime/simt.h"
#include "runtime/cuda/ptx/ptx.h"

namespace vdcores::emulator {

constexpr uint64_t kSeeds = 32;

template <class T>
T* shared_at(size_t offset = 0) {
  return reinterpret_cast<T*>(ptx::shared_memory() + offset);
}

/// Makes a barrier at the start of shared memory. All the block's `threads` call it.
inline ptx::Barrier* make_barrier(int arrivals, int threads = ptx::kWarpSize) {
  auto* barrier = shared_at<ptx::Barrier>();
  if (ptx::thread_index() == 0) ptx::barrier_init(barrier, arrivals);
  ptx::sync_threads(0, threads);
  return barrier;
}

inline void wait(ptx::Barrier* barrier, uint32_t parity) {
  while (!ptx::barrier_try_wait(barrier, parity)) {
  }
}

/// For how many of the seeds `trial` returns true.
template <class Trial>
uint64_t count_seeds(Trial trial) {
  uint64_t count = 0;
  for (uint64_t seed = 0; seed < kSeeds; ++seed) count += trial(seed) ? 1 : 0;
  return count;
}

}  // namespace vdcores::emulator
