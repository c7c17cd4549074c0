// mbarriers, and the asynchronous copies that complete on them.
#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "emulator_runtime/gpu.h"
#include "runtime/cuda/ptx/ptx.h"

namespace vdcores::ptx {
namespace {

using emulator::Block;
using emulator::Gpu;
using emulator::MemoryBarrier;

constexpr int kMaxCount = (1 << 20) - 1;  // of a barrier's arrivals, and of its bytes
constexpr uint32_t kCopyUnit = 16;
constexpr uint64_t kTryWaitNs = 4000;
constexpr uint32_t kMaxCopyNs = 2000;
constexpr uint32_t kStragglerOdds = 16;
constexpr uint32_t kMaxStragglerNs = 10'000;
// A barrier's word is this plus its index in the block's table, so an overwritten one is noticed.
constexpr uint64_t kBarrierTag = 0xBA221E2500000000U;

ptrdiff_t offset_of(const Block& block, const Barrier* barrier) {
  return reinterpret_cast<const std::byte*>(barrier) - block.shared.data();
}

MemoryBarrier* find(Block& block, const Barrier* barrier) {
  const uint64_t index = barrier->state - kBarrierTag;
  if (index >= block.memory_barriers.size()) return nullptr;
  return block.memory_barriers[index].address == barrier ? &block.memory_barriers[index] : nullptr;
}

[[noreturn]] void fail_barrier(const Block& block, const Barrier* barrier, const char* fault) {
  Gpu::current().fail("the barrier at shared offset {} of block {} {}", offset_of(block, barrier),
                      block.index, fault);
}

MemoryBarrier& state_of(Block& block, const Barrier* barrier) {
  MemoryBarrier* state = find(block, barrier);
  if (state == nullptr) fail_barrier(block, barrier, "is uninitialised or overwritten");
  return *state;
}

MemoryBarrier& checked_state_of(Gpu& gpu, const char* what, const Barrier* barrier) {
  gpu.check_shared(what, barrier, sizeof(Barrier), alignof(Barrier));
  return state_of(gpu.block(), barrier);
}

/// Checks the counts after a change, and completes the phase if nothing more is due.
void settle(Block& block, MemoryBarrier& state) {
  if (state.arrivals_due < 0) fail_barrier(block, state.address, "has too many arrivals in one phase");
  if (state.bytes_due > kMaxCount || state.bytes_due < -kMaxCount) {
    fail_barrier(block, state.address, "overflows its count of bytes");
  }
  if (state.arrivals_due > 0) return;
  if (state.bytes_due < 0) fail_barrier(block, state.address, "received more bytes than it expected");
  if (state.bytes_due > 0 || state.holds > 0) return;
  state.arrivals_due = state.arrivals;
  state.phase ^= 1U;
  Gpu::wake(block, state.address);
}

void arrive(const char* what, Barrier* barrier, uint32_t bytes) {
  Gpu& gpu = Gpu::current();
  MemoryBarrier& state = checked_state_of(gpu, what, barrier);
  state.bytes_due += bytes;
  --state.arrivals_due;
  settle(gpu.block(), state);
  gpu.signal();
}

bool has_completed(Gpu& gpu, const char* what, const Barrier* barrier, uint32_t parity) {
  if (parity > 1) gpu.fail("{}: parity {} is neither 0 nor 1", what, parity);
  return checked_state_of(gpu, what, barrier).phase != parity;
}

void check_source(Gpu& gpu, const char* what, const void* from, uint32_t bytes) {
  gpu.check_global(what, from, kCopyUnit);
  if (bytes == 0 || bytes % kCopyUnit != 0) {
    gpu.fail("{}: {} bytes is not a positive multiple of {}", what, bytes, kCopyUnit);
  }
}

/// What lies in `block` where `here` does in the current one.
template <class T>
T* place_in(Block& block, T* here) {
  return reinterpret_cast<T*>(block.shared.data() +
                              (reinterpret_cast<std::byte*>(here) - Gpu::current().block().shared.data()));
}

/// Poisons the destination now, reads the source later, and delivers it later still; returns when.
uint64_t start_copy(Gpu& gpu, const char* what, Block& block, void* here, const void* from, uint32_t bytes) {
  check_source(gpu, what, from, bytes);
  gpu.check_shared(what, here, bytes, kCopyUnit);
  void* to = place_in(block, here);
  std::memset(to, emulator::kPoison, bytes);
  ++block.copies_in_flight;

  emulator::Random& random = gpu.random();
  const uint32_t delay = 1 + random.below(random.one_in(kStragglerOdds) ? kMaxStragglerNs : kMaxCopyNs);
  const auto in_transit = std::make_shared<std::vector<std::byte>>();
  const auto* source = static_cast<const std::byte*>(from);
  gpu.at(gpu.now() + random.below(delay), [=] { in_transit->assign(source, source + bytes); });
  gpu.at(gpu.now() + delay, [=, &block] {
    std::memcpy(to, in_transit->data(), bytes);
    --block.copies_in_flight;
  });
  return gpu.now() + delay;
}

void start_bulk_copy(const char* what, Block& block, void* to, const void* from, uint32_t bytes,
                     Barrier* barrier) {
  Gpu& gpu = Gpu::current();
  checked_state_of(gpu, what, barrier);
  gpu.at(start_copy(gpu, what, block, to, from, bytes), [&block, bytes, there = place_in(block, barrier)] {
    MemoryBarrier& state = state_of(block, there);
    state.bytes_due -= bytes;
    settle(block, state);
  });
}

}  // namespace

void barrier_init(Barrier* barrier, int arrivals) {
  Gpu& gpu = Gpu::current();
  gpu.check_shared(__func__, barrier, sizeof(Barrier), alignof(Barrier));
  if (arrivals < 1 || arrivals > kMaxCount) {
    gpu.fail("barrier_init: {} arrivals is outside 1 to {}", arrivals, kMaxCount);
  }
  Block& block = gpu.block();
  if (find(block, barrier) == nullptr) {
    barrier->state = kBarrierTag + block.memory_barriers.size();
    block.memory_barriers.push_back({.address = barrier});
  }
  state_of(block, barrier) = {.address = barrier, .arrivals = arrivals, .arrivals_due = arrivals};
}

void barrier_arrive(Barrier* barrier) { arrive(__func__, barrier, 0); }

void barrier_arrive_expect(Barrier* barrier, uint32_t bytes) { arrive(__func__, barrier, bytes); }

bool barrier_test(Barrier* barrier, uint32_t parity) {
  Gpu& gpu = Gpu::current();
  gpu.yield();
  return has_completed(gpu, __func__, barrier, parity);
}

bool barrier_try_wait(Barrier* barrier, uint32_t parity) {
  Gpu& gpu = Gpu::current();
  if (has_completed(gpu, __func__, barrier, parity)) return true;
  gpu.sleep(kTryWaitNs, barrier);
  return has_completed(gpu, __func__, barrier, parity);
}

void bulk_copy(void* to, const void* from, uint32_t bytes, Barrier* barrier, Eviction /*eviction*/) {
  start_bulk_copy(__func__, Gpu::current().block(), to, from, bytes, barrier);
}

void bulk_copy_to_both(void* to, const void* from, uint32_t bytes, Barrier* barrier) {
  Gpu& gpu = Gpu::current();
  for (Block* block : {&gpu.block(), &gpu.partner(__func__)})
    start_bulk_copy(__func__, *block, to, from, bytes, barrier);
}

void partner_arrive(Barrier* barrier) {
  Gpu& gpu = Gpu::current();
  checked_state_of(gpu, __func__, barrier);
  Block& partner = gpu.partner(__func__);
  MemoryBarrier& state = state_of(partner, place_in(partner, barrier));
  --state.arrivals_due;
  settle(partner, state);
  gpu.signal();
}

// A kernel calls it once.
void sync_partners() {
  Gpu& gpu = Gpu::current();
  const Block& partner = gpu.partner(__func__);
  Block& block = gpu.block();
  sync_warp();
  if (gpu.thread().lane() == 0) {
    ++block.warps_met;
    gpu.signal();
    while (block.warps_met + partner.warps_met < 2 * block.warps.size()) gpu.yield();
  }
  sync_warp();
}

void bulk_prefetch(const void* from, uint32_t bytes) {
  Gpu& gpu = Gpu::current();
  check_source(gpu, __func__, from, bytes);
  if (emulator::on_prefetch) emulator::on_prefetch(from);
}

void async_copy(void* to, const void* from, Eviction /*eviction*/) {
  Gpu& gpu = Gpu::current();
  uint64_t& last_landing = gpu.thread().async_copies_land_at;
  last_landing = std::max(last_landing, start_copy(gpu, __func__, gpu.block(), to, from, kCopyUnit));
}

void async_copy_burst(void* to, const void* from, Eviction eviction) {
  for (size_t byte = 0; byte < size_t{kBurstCopies} * kWarpSize * kCopyUnit; byte += kWarpSize * kCopyUnit)
    async_copy(static_cast<std::byte*>(to) + byte, static_cast<const std::byte*>(from) + byte, eviction);
}

void async_copy_hold(Barrier* barrier) {
  Gpu& gpu = Gpu::current();
  ++checked_state_of(gpu, __func__, barrier).holds;
  gpu.at(gpu.thread().async_copies_land_at, [=, &block = gpu.block()] {
    MemoryBarrier& state = state_of(block, barrier);
    --state.holds;
    settle(block, state);
  });
}

// The host has one view of memory, so there are no proxies to order.
void fence_async_shared() {}
void fence_async_global() {}

}  // namespace vdcores::ptx
