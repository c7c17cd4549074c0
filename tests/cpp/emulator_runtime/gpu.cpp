#include "emulator_runtime/gpu.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>

#include "base/portable.h"

namespace vdcores::emulator {
namespace {

constexpr int kMaxThreads = 1024;
constexpr uint32_t kRoundNs = 100;
constexpr uint32_t kMaxCollectivesPerTurn = 32;
// Now and then a warp falls far behind the others.
constexpr uint32_t kStallOdds = 32;
constexpr uint32_t kMaxStallNs = 32 * kRoundNs;
constexpr uint32_t kYieldAfterSignalOdds = 4;
// After this many rounds of nothing but polling the clock gathers speed, to reach deadlines cheaply.
constexpr uint64_t kPatientRounds = 1024;

template <class Visit>
void for_each_lane(Warp& warp, uint32_t lanes, Visit visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(warp.lanes[std::countr_zero(lanes)]);
}

template <class Predicate>
void wake_if(Warp& warp, Predicate is_due) {
  warp.wake_at = kNever;
  for_each_lane(warp, warp.asleep, [&](const Thread& thread) {
    if (is_due(thread)) {
      warp.asleep &= ~thread.bit();
      warp.ready |= thread.bit();
    } else {
      warp.wake_at = std::min(warp.wake_at, thread.wake_at);
    }
  });
}

std::string describe_wait(const Warp& warp) {
  for (int id = 0; id < kNamedBarriers; ++id) {
    const NamedBarrier& barrier = warp.block->named_barriers[id];
    if (std::ranges::find(barrier.waiting, &warp) == barrier.waiting.end()) continue;
    return fmt::format("at named barrier {}, which has {} of {} threads", id,
                       barrier.waiting.size() * kWarpSize, barrier.threads);
  }
  return fmt::format("in {} for lanes {:#010x}, which have exited", warp.collective, ~warp.meeting);
}

}  // namespace

void launch(const Grid& grid, const std::function<void()>& kernel) {
  if (grid.blocks < 1 || grid.threads < 1 || grid.threads > kMaxThreads || grid.threads % kWarpSize != 0) {
    throw std::runtime_error(
        fmt::format("cannot launch {} blocks of {} threads: a block is 1 to {} whole warps", grid.blocks,
                    grid.threads, kMaxThreads / kWarpSize));
  }
  Gpu(grid, kernel).run();
}

Gpu::Gpu(const Grid& grid, const std::function<void()>& kernel)
    : grid_(grid),
      kernel_(kernel),
      random_(grid.seed),
      blocks_(grid.blocks),
      warps_(blocks_.size() * grid.threads / kWarpSize),
      threads_(warps_.size() * kWarpSize),
      live_blocks_(grid.blocks) {
  if (current_ != nullptr) current_->fail("a kernel cannot launch another");
  static thread_local Stacks stacks;
  stacks.reserve(threads_.size());

  const size_t warps_per_block = grid.threads / kWarpSize;
  for (int i = 0; i < grid.blocks; ++i) {
    Block& block = blocks_[i];
    block.index = i;
    block.live_threads = grid.threads;
    block.warps = std::span(warps_).subspan(i * warps_per_block, warps_per_block);
    block.storage.resize(ceil_div(grid.shared_bytes, sizeof(Block::Line)));
    block.shared = std::as_writable_bytes(std::span(block.storage)).first(grid.shared_bytes);
    std::ranges::fill(block.shared, std::byte{kPoison});
  }
  for (size_t i = 0; i < warps_.size(); ++i) {
    warps_[i].block = &blocks_[i / warps_per_block];
    warps_[i].lanes = &threads_[i * kWarpSize];
  }
  for (size_t i = 0; i < threads_.size(); ++i) {
    threads_[i].warp = &warps_[i / kWarpSize];
    threads_[i].index = static_cast<int>(i % grid.threads);
    threads_[i].fiber.prepare(stacks[i], thread_main);
  }
  current_ = this;
}

Gpu::~Gpu() { current_ = nullptr; }

void Gpu::run() {
  while (true) {
    run_round();
    if (live_blocks_ == 0) return;
    advance_time();
  }
}

void Gpu::thread_main() {
  Gpu& gpu = current();
  try {
    gpu.kernel_();
    gpu.note_progress();
    Block& block = gpu.block();
    if (--block.live_threads == 0) {
      --gpu.live_blocks_;
      if (block.copies_in_flight != 0)
        gpu.fail("the block exits with {} copies in flight", block.copies_in_flight);
    }
    gpu.suspend();  // for good, as the lane is in no set
  } catch (...) {
    gpu.error_ = std::current_exception();
  }
  gpu.thread_->fiber.switch_to(gpu.scheduler_);
}

void Gpu::run_round() {
  round_.clear();
  for (Warp& warp : warps_) {
    if (warp.wake_at <= now_) wake_if(warp, [&](const Thread& thread) { return thread.wake_at <= now_; });
    warp.ready |= std::exchange(warp.yielded, 0);
    if (warp.ready == 0 || warp.stalled_until > now_) continue;
    round_.push_back(&warp);
    std::swap(round_.back(), round_[random_.below(static_cast<uint32_t>(round_.size()))]);
  }
  for (Warp* warp : round_) {
    if (random_.one_in(kStallOdds)) {
      warp->stalled_until = now_ + random_.below(kMaxStallNs);
    } else {
      run_turn(*warp);
    }
  }
}

void Gpu::run_turn(Warp& warp) {
  collectives_left_ = 1 + static_cast<int>(random_.below(kMaxCollectivesPerTurn));
  scheduler_.switch_to(take_ready_lane(warp));
  thread_ = nullptr;
  if (error_) std::rethrow_exception(error_);
}

void Gpu::advance_time() {
  uint64_t next = events_.empty() ? kNever : events_.begin()->first;
  for (const Warp& warp : warps_) {
    next = std::min(next, warp.wake_at);
    if ((warp.ready | warp.yielded) != 0) next = std::min(next, warp.stalled_until);
    if (next <= now_) break;
  }
  if (next == kNever) fail_blocked();

  const uint64_t haste = std::max(++idle_rounds_, kPatientRounds) - kPatientRounds;
  now_ = std::max(next, now_ + kRoundNs + haste);
  while (!events_.empty() && events_.begin()->first <= now_) {
    events_.extract(events_.begin()).mapped()();
    note_progress();
  }
}

Fiber& Gpu::take_ready_lane(Warp& warp) {
  const int start = static_cast<int>(random_.below(kWarpSize));
  const int lane = (start + std::countr_zero(std::rotr(warp.ready, start))) % kWarpSize;
  warp.ready &= ~(1U << lane);
  thread_ = &warp.lanes[lane];
  return thread_->fiber;
}

void Gpu::suspend() {
  Fiber& fiber = thread_->fiber;
  if (fiber.overflowed()) fail("overflowed its stack of {} bytes", kStackBytes);
  Warp& warp = *thread_->warp;
  fiber.switch_to(warp.ready != 0 && collectives_left_ > 0 ? take_ready_lane(warp) : scheduler_);
}

void Gpu::yield() {
  thread_->warp->yielded |= thread_->bit();
  suspend();
}

void Gpu::signal() {
  note_progress();
  if (random_.one_in(kYieldAfterSignalOdds)) yield();
}

void Gpu::sleep(uint64_t duration_ns, const void* wake_on) {
  Warp& warp = *thread_->warp;
  thread_->wake_at = now_ + duration_ns;
  thread_->wake_on = wake_on;
  warp.wake_at = std::min(warp.wake_at, thread_->wake_at);
  warp.asleep |= thread_->bit();
  suspend();
}

void Gpu::wake(Block& block, const void* wake_on) {
  for (Warp& warp : block.warps) {
    wake_if(warp, [&](const Thread& thread) { return thread.wake_on == wake_on; });
  }
}

void Gpu::fail_outside_launch() { throw std::runtime_error("device code was called outside a launch"); }

void Gpu::fail_with(const std::string& message) const {
  std::string place = fmt::format("seed {}", grid_.seed);
  if (thread_ != nullptr)
    place += fmt::format(", block {}, thread {}", thread_->warp->block->index, thread_->index);
  throw std::runtime_error(fmt::format("emulator ({}): {}", place, message));
}

void Gpu::fail_blocked() const {
  constexpr int kMaxListed = 32;
  std::string waits;
  int listed = 0;
  for (const Warp& warp : warps_) {
    if (warp.meeting == 0) continue;
    waits += fmt::format("\n  block {}, warp {} waits {}", warp.block->index, warp.lanes->index / kWarpSize,
                         describe_wait(warp));
    if (++listed == kMaxListed) break;
  }
  fail("all threads are blocked{}", waits);
}

}  // namespace vdcores::emulator
