// Threads, warps and clocks. Part of ptx.h.
#pragma once

namespace vdcores::ptx {

constexpr uint32_t kAllLanes = 0xFFFFFFFFU;

// Volatile, or all that every handler derives from it is hoisted out of the task loop and spilled.
VD_PTX int thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < 1024);
  return static_cast<int>(index);
}

VD_PTX int block_index() { return static_cast<int>(blockIdx.x); }

VD_PTX std::byte* shared_memory() {
  extern __shared__ __align__(128) std::byte dynamic_shared[];
  return dynamic_shared;
}

VD_PTX void sync_warp() { __syncwarp(); }

VD_PTX void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

VD_PTX bool sync_threads_any(int id, int threads, bool vote) {
  uint32_t any;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p;}"
               : "=r"(any)
               : "r"(id), "r"(threads), "r"(uint32_t{vote})
               : "memory");
  return any != 0;
}

VD_PTX uint32_t shuffle(uint32_t value, int from_lane) { return __shfl_sync(kAllLanes, value, from_lane); }

VD_PTX uint32_t shuffle_xor(uint32_t value, int lane_mask) {
  return __shfl_xor_sync(kAllLanes, value, lane_mask);
}

VD_PTX bool any_lane(bool vote) { return __any_sync(kAllLanes, vote) != 0; }

VD_PTX uint32_t largest_of_lanes(uint32_t value) { return __reduce_max_sync(kAllLanes, value); }

VD_PTX bool elect_one() {
#if __CUDA_ARCH__ >= 900
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
#else
  return thread_index() % kWarpSize == 0;
#endif
}

VD_PTX void sleep_ns(uint32_t duration) { asm volatile("nanosleep.u32 %0;" ::"r"(duration)); }

VD_PTX uint32_t cycle_count() {
  uint32_t count;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(count));
  return count;
}

VD_PTX uint64_t global_time_ns() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

}  // namespace vdcores::ptx
