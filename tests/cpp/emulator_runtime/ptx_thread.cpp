// Threads, warps and clocks.
#include <algorithm>

#include "emulator_runtime/gpu.h"
#include "runtime/cuda/ptx/ptx.h"

namespace vdcores::ptx {
namespace {

using emulator::Gpu;
using emulator::Lanes;
using emulator::Warp;

constexpr uint32_t kMaxSleepNs = 1'000'000;

struct Shuffle {
  uint32_t value;
  int from_lane;
  uint32_t result = 0;
};

uint32_t exchange(const char* name, Shuffle mine) {
  Gpu::current().meet(name, mine, [](Lanes<Shuffle> lanes) {
    for (int i = 0; i < kWarpSize; ++i) lanes[i].result = lanes[lanes[i].from_lane & (kWarpSize - 1)].value;
  });
  return mine.result;
}

struct Arrival {
  int id;
  int threads;
  bool vote;
};

void open(emulator::NamedBarrier& barrier) {
  bool any = false;
  for (const Warp* warp : barrier.waiting) {
    for (int i = 0; i < kWarpSize; ++i) any |= Lanes<Arrival>{*warp}[i].vote;
  }
  for (Warp* warp : barrier.waiting) {
    for (int i = 0; i < kWarpSize; ++i) Lanes<Arrival>{*warp}[i].vote = any;
    Gpu::release(*warp);
  }
  barrier.waiting.clear();
}

bool arrive_and_wait(const char* name, Arrival mine) {
  Gpu& gpu = Gpu::current();
  const int block_threads = static_cast<int>(gpu.block().warps.size()) * kWarpSize;
  if (mine.id < 0 || mine.id >= emulator::kNamedBarriers) gpu.fail("there is no named barrier {}", mine.id);
  if (mine.threads <= 0 || mine.threads > block_threads || mine.threads % kWarpSize != 0) {
    gpu.fail("{}: {} threads are not whole warps of a block of {}", name, mine.threads, block_threads);
  }
  gpu.gather(name, mine, [&](Warp& warp) {
    for (int i = 0; i < kWarpSize; ++i) {
      const Arrival& other = Lanes<Arrival>{warp}[i];
      if (other.id == mine.id && other.threads == mine.threads) continue;
      gpu.fail("calls {}({}, {}), while lane {} calls {}({}, {})", name, mine.id, mine.threads, i, name,
               other.id, other.threads);
    }
    emulator::NamedBarrier& barrier = gpu.block().named_barriers[mine.id];
    if (!barrier.waiting.empty() && (barrier.threads != mine.threads || barrier.collective != name)) {
      gpu.fail("calls {}({}, {}), while another warp is in {}({}, {})", name, mine.id, mine.threads,
               barrier.collective, mine.id, barrier.threads);
    }
    barrier.threads = mine.threads;
    barrier.collective = name;
    barrier.waiting.push_back(&warp);
    if (static_cast<int>(barrier.waiting.size()) * kWarpSize == barrier.threads) open(barrier);
  });
  return mine.vote;
}

}  // namespace

int thread_index() { return Gpu::current().thread().index; }

int block_index() { return Gpu::current().block().index; }

std::byte* shared_memory() { return Gpu::current().block().shared.data(); }

void sync_warp() {
  struct {
  } nothing;
  Gpu::current().gather(__func__, nothing, Gpu::release);
}

void sync_threads(int id, int threads) { arrive_and_wait(__func__, {id, threads, false}); }

bool sync_threads_any(int id, int threads, bool vote) {
  return arrive_and_wait(__func__, {id, threads, vote});
}

uint32_t shuffle(uint32_t value, int from_lane) { return exchange(__func__, {value, from_lane}); }

uint32_t shuffle_xor(uint32_t value, int lane_mask) {
  return exchange(__func__, {value, thread_index() ^ lane_mask});
}

bool any_lane(bool vote) {
  Gpu::current().meet(__func__, vote, [](Lanes<bool> lanes) {
    bool any = false;
    for (int i = 0; i < kWarpSize; ++i) any |= lanes[i];
    for (int i = 0; i < kWarpSize; ++i) lanes[i] = any;
  });
  return vote;
}

uint32_t largest_of_lanes(uint32_t value) {
  Gpu::current().meet(__func__, value, [](Lanes<uint32_t> lanes) {
    uint32_t largest = 0;
    for (int i = 0; i < kWarpSize; ++i) largest = std::max(largest, lanes[i]);
    for (int i = 0; i < kWarpSize; ++i) lanes[i] = largest;
  });
  return value;
}

bool elect_one() {
  sync_warp();
  return thread_index() % kWarpSize == 0;
}

// The hardware promises only a time between none and twice the one asked for.
void sleep_ns(uint32_t duration) {
  Gpu& gpu = Gpu::current();
  gpu.sleep(gpu.random().below(2 * std::min(duration, kMaxSleepNs) + 1));
}

uint32_t cycle_count() { return static_cast<uint32_t>(2 * global_time_ns()); }

uint64_t global_time_ns() {
  Gpu& gpu = Gpu::current();
  gpu.yield();
  return gpu.now();
}

}  // namespace vdcores::ptx
