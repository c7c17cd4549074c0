// Everything that device code asks of the hardware. In a kernel these are the instructions in the
// headers beside this one; under a host compiler the tests' emulator defines them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/portable.h"

#ifdef __CUDACC__
#define VD_PTX VD_DEVICE
#else
#define VD_PTX
#endif

namespace vdcores::ptx {

constexpr int kWarpSize = 32;

/// Four registers: a 16-byte access, or four 8x8 matrix fragments.
struct alignas(16) Quad {
  uint32_t x, y, z, w;
};

/// An mbarrier in shared memory.
struct alignas(8) Barrier {
  uint64_t state;
};

// Threads. Warp-wide calls need all 32 lanes.
VD_PTX int thread_index();
VD_PTX int block_index();
VD_PTX std::byte* shared_memory();
VD_PTX void sync_warp();
/// Named barrier `id` (0 to 15) for `threads` threads, in whole warps.
VD_PTX void sync_threads(int id, int threads);
/// As `sync_threads`; returns whether `vote` was true in any of them.
VD_PTX bool sync_threads_any(int id, int threads, bool vote);
VD_PTX uint32_t shuffle(uint32_t value, int from_lane);
VD_PTX uint32_t shuffle_xor(uint32_t value, int lane_mask);
VD_PTX bool any_lane(bool vote);
VD_PTX uint32_t largest_of_lanes(uint32_t value);
/// True in one lane. The compiler then knows that there is only one, which makes bulk copies cheaper.
VD_PTX bool elect_one();
VD_PTX void sleep_ns(uint32_t duration);
/// This SM's own.
VD_PTX uint32_t cycle_count();
/// The same on every SM, but it may tick coarsely.
VD_PTX uint64_t global_time_ns();

// Barriers. An arrival releases and a successful wait acquires, both within the block.
VD_PTX void barrier_init(Barrier* barrier, int arrivals);
VD_PTX void barrier_arrive(Barrier* barrier);
/// Arrives, and keeps the phase open until bulk copies have delivered `bytes` more.
VD_PTX void barrier_arrive_expect(Barrier* barrier, uint32_t bytes);
/// Whether the latest completed phase has this parity. A new barrier answers yes to 1.
VD_PTX bool barrier_test(Barrier* barrier, uint32_t parity);
/// As `barrier_test`, but the thread may sleep a while before it says no.
VD_PTX bool barrier_try_wait(Barrier* barrier, uint32_t parity);

// Asynchronous copies from global to shared memory. Addresses and sizes are multiples of 16.
enum class Eviction : uint8_t { kNormal, kFirst };
VD_PTX void bulk_copy(void* to, const void* from, uint32_t bytes, Barrier* barrier, Eviction eviction);
/// Brings bytes into L2, on cards with bulk copies.
VD_PTX void bulk_prefetch(const void* from, uint32_t bytes);
/// Sixteen bytes, on cards without bulk copies.
VD_PTX void async_copy(void* to, const void* from, Eviction eviction);
/// `kBurstCopies` of those, each a warp's 512 bytes after the last. They share one computation of the
/// addresses, without which a warp cannot keep up with memory.
constexpr int kBurstCopies = 4;
VD_PTX void async_copy_burst(void* to, const void* from, Eviction eviction);
/// Keeps the barrier's phase open until this thread's `async_copy`s so far have landed. It does not
/// count as one of the phase's arrivals.
VD_PTX void async_copy_hold(Barrier* barrier);
/// Orders earlier ordinary accesses before later bulk copies.
VD_PTX void fence_async_shared();
VD_PTX void fence_async_global();

// Clusters of two blocks, on cards with bulk copies. A block's partner has the index that differs in bit 0.
/// For all threads of both. It makes the barriers that each has set up visible to the other.
VD_PTX void sync_partners();
/// Arrives at the partner's barrier that lies where this one does.
VD_PTX void partner_arrive(Barrier* barrier);
/// A `bulk_copy` that lands at the same place in both blocks, and counts on the barrier of each.
VD_PTX void bulk_copy_to_both(void* to, const void* from, uint32_t bytes, Barrier* barrier);

// Global memory, at the scope of the GPU.
VD_PTX uint32_t load_relaxed(const uint32_t* from);
/// Each of the four words is read whole; the four are not one snapshot.
VD_PTX Quad load_relaxed(const Quad* from);
/// Makes an acquire of a `load_relaxed` of this word that the thread has done.
VD_PTX void acquire(const uint32_t* word);
VD_PTX void store_relaxed(uint32_t* to, uint32_t value);
VD_PTX void add_release(uint32_t* to, uint32_t value);
/// Returns what was there.
VD_PTX uint32_t compare_and_swap_relaxed(uint32_t* at, uint32_t expected, uint32_t desired);

// Shared memory, at the scope of the block.
VD_PTX uint32_t load_shared_relaxed(const uint32_t* from);
VD_PTX uint32_t load_shared_acquire(const uint32_t* from);
VD_PTX void store_shared_relaxed(uint32_t* to, uint32_t value);
VD_PTX void store_shared_release(uint32_t* to, uint32_t value);
VD_PTX void add_shared_relaxed(uint32_t* to, uint32_t value);

// Tensor cores, on bf16 with fp32 sums. All are warp-wide.
/// `ldmatrix.x4`: lane i names the 16 bytes of row i % 8 of matrix i / 8, in shared memory.
VD_PTX Quad load_matrices(const void* row);
VD_PTX Quad load_matrices_transposed(const void* row);
/// `mma.m16n8k16`: sums += a * b.
VD_PTX void multiply_add(float (&sums)[4], Quad a, uint32_t b_low, uint32_t b_high);
/// Multiplies two pairs of bf16, element by element. Not warp-wide.
VD_PTX uint32_t multiply_pairs(uint32_t a, uint32_t b);
/// a * b + c likewise, rounded once.
VD_PTX uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c);

}  // namespace vdcores::ptx

#ifdef __CUDACC__
namespace vdcores::ptx {

/// A pointer into shared memory, as instructions take it.
VD_PTX uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

}  // namespace vdcores::ptx

#include "runtime/cuda/ptx/barrier.cuh"
#include "runtime/cuda/ptx/cluster.cuh"
#include "runtime/cuda/ptx/copy.cuh"
#include "runtime/cuda/ptx/memory.cuh"
#include "runtime/cuda/ptx/mma.cuh"
#include "runtime/cuda/ptx/thread.cuh"
#endif
