// The compute core: eight warps that run one handler after another.
#pragma once

#include "runtime/cuda/control.h"
#include "runtime/cuda/ptx/warpgroup.h"
#include "runtime/invoke.h"

namespace vdcores::gpu {

VD_DEVICE float shuffle(float value, int from_lane) {
  return bit_cast<float>(ptx::shuffle(bit_cast<uint32_t>(value), from_lane));
}

VD_DEVICE float shuffle_xor(float value, int lane_mask) {
  return bit_cast<float>(ptx::shuffle_xor(bit_cast<uint32_t>(value), lane_mask));
}

/// Combines the lanes whose numbers differ only in the bits from `First` up to, not including, `End`.
template <int First, int End, class Combine>
VD_DEVICE float combine_lanes(float value, Combine combine) {
  VD_UNROLL
  for (int mask = First; mask < End; mask *= 2) value = combine(value, shuffle_xor(value, mask));
  return value;
}

/// Each of the first `Lanes` gets the sum of the values up to its own.
template <int Lanes, class Number>
VD_DEVICE Number running_sum(Number value) {
  VD_UNROLL
  for (int distance = 1; distance < Lanes; distance *= 2) {
    const uint32_t earlier = ptx::shuffle(bit_cast<uint32_t>(value), greater(0, lane_index() - distance));
    if (lane_index() >= distance) value += bit_cast<Number>(earlier);
  }
  return value;
}

struct Plus {
  VD_DEVICE float operator()(float a, float b) const { return a + b; }
};
struct Largest {
  VD_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// One warp; see isa/ports.h.
struct Team {
  template <class F>
  VD_DEVICE static void each(int count, F f) {
    VD_NO_UNROLL
    for (int i = lane_index(); i < count; i += ptx::kWarpSize) f(i);
  }
  VD_DEVICE static float sum(float value) { return combine_lanes<1, ptx::kWarpSize>(value, Plus{}); }
  VD_DEVICE static float max(float value) { return combine_lanes<1, ptx::kWarpSize>(value, Largest{}); }
  VD_DEVICE static bool leads() { return lane_index() == 0; }
};

/// See isa/ports.h.
class Core {
 public:
  static constexpr bool kIsGpu = true;
  static constexpr int kWarps = kComputeWarps;

  template <class T>
  class Stream;
  template <class T>
  class Streams;
  class Stepper;

  VD_DEVICE Core(const Frame& frame, bool may_trace) : frame_(frame), may_trace_(may_trace) {}

  VD_DEVICE static int warp() {
    return static_cast<int>(static_cast<unsigned>(ptx::thread_index()) / ptx::kWarpSize);
  }
  /// The same by a shuffle of all lanes, which shows the compiler that they agree. Around a warp-wide
  /// instruction, branch on this: after a branch on `warp()` it guards what follows against divergence.
  /// That costs 1 to 4%, and shows in `cuobjdump -sass` as about 100 `BRA.DIV` in a narrow kernel instead
  /// of 10.
  VD_DEVICE static int uniform_warp() {
    constexpr uint32_t kBound = 16;  // which the compiler would forget
    static_assert(kThreads <= kBound * ptx::kWarpSize);
    return static_cast<int>(ptx::shuffle(warp(), 0) % kBound);
  }

  template <class F>
  VD_DEVICE static void each(int count, F f) {
    VD_NO_UNROLL
    for (int i = ptx::thread_index(); i < count; i += kComputeThreads) f(i);
  }
  template <class F>
  VD_DEVICE static void each(int rows, int cols, F f) {
    // A row goes to one warp or to all of them, which needs no division.
    const bool by_warps = rows >= kComputeWarps || cols <= ptx::kWarpSize;
    const int first_col = by_warps ? lane_index() : ptx::thread_index();
    VD_NO_UNROLL
    for (int row = by_warps ? warp() : 0; row < rows; row += by_warps ? kComputeWarps : 1) {
      VD_NO_UNROLL
      for (int col = first_col; col < cols; col += by_warps ? ptx::kWarpSize : kComputeThreads) f(row, col);
    }
  }
  template <class F>
  VD_DEVICE static void each_team(int count, F f) {
    Team team;
    VD_NO_UNROLL
    for (int i = uniform_warp(); i < count; i += kComputeWarps) f(team, i);
  }
  VD_DEVICE static float sum(float value) { return combine_warps(Team::sum(value), Plus{}); }
  VD_DEVICE static float max(float value) { return combine_warps(Team::max(value), Largest{}); }
  VD_DEVICE static void sync() { ptx::sync_threads(kComputeBarrier, kComputeThreads); }
  VD_DEVICE static bool leads() { return ptx::thread_index() == 0; }
  VD_DEVICE static void add(uint32_t* counter, uint32_t amount) { ptx::add_shared_relaxed(counter, amount); }
  template <class T>
  VD_DEVICE T* scratch() const {
    return reinterpret_cast<T*>(ptx::shared_memory() + frame_.scratch_offset);
  }

  // For the runtime.
  VD_DEVICE const Frame& frame() const { return frame_; }
  VD_DEVICE static const Bases& bases() { return control().bases; }

  /// A lane tests each of the `ports`, since one test after another would delay every task.
  VD_DEVICE void await_held(const code::Task& task, uint32_t ports) const {
    const code::Input& input = task.inputs[lesser(lane_index(), kMaxInputs - 1)];
    const uint32_t barrier = input.barrier, parity = input.parity;
    const auto is_late = [&] {
      return barrier != code::kNoBarrier && (ports >> lane_index() & 1) != 0 &&
             !ptx::barrier_test(&control().places[kFirstHeldPlace + barrier].full, parity);
    };
    if (!ptx::any_lane(is_late())) [[likely]]
      return;
    count_time(0, -1);
    VD_NO_UNROLL
    while (ptx::any_lane(is_late() && !is_aborted())) {
    }
    count_time(0, 1);
  }

  template <class T>
  VD_DEVICE Tile<T> held(const code::Input& input) const {
    if (input.barrier != code::kNoBarrier)
      await(0, control().places[kFirstHeldPlace + input.barrier], input.parity);
    return landed<T>(input);
  }

  template <class T>
  VD_DEVICE Tile<T> landed(const code::Input& input) const {
    return packed_tile<T>(ptx::shared_memory() + frame_.held_offset + input.offset, input.rows, input.cols,
                          input.group_shift);
  }

  template <class T>
  VD_DEVICE Stream<T> open_later(const code::Input& input) {
    ptx::sync_warp();  // one lane has kept the cursor of the stream before
    return {*this, input};
  }

  template <class Handlers>
  VD_DEVICE void run() {
    const code::Extent& extent = control().task_extent;
    if (extent.count == 0) return;
    fetch(0);
    await_fetch(0);
    sync();
    VD_NO_UNROLL
    for (uint32_t index = 0; index < extent.count; ++index) {
      fetch(index + 1);
      const code::Task& task = control().tasks[index & 1];
      begin_stamp(index);
      dispatch(Handlers{}, *this, task);
      await_fetch(index + 1);
      const uint32_t signal = task.signal;
      if (ptx::sync_threads_any(kComputeBarrier, kComputeThreads, is_aborted())) return;
      // Different warps, so that neither waits for the other's fence.
      if (ptx::thread_index() == kComputeThreads - 1) {
        ptx::fence_async_shared();  // bulk copies may now replace what the task held
        ptx::store_shared_release(&control().tasks_done, index + 1);
      }
      if (ptx::thread_index() == kComputeThreads - 1 - ptx::kWarpSize && signal != code::kNoCounter)
        ptx::add_release(counter_word(frame_, signal), 1);
      end_stamp(index);
    }
  }

 private:
  static constexpr int kFetchingWarp = kComputeWarps - 3;

  /// Starts to bring in a task while the one before it runs. No register waits for it.
  VD_DEVICE void fetch(uint32_t index) const {
    if (uniform_warp() != kFetchingWarp) return;
    const code::Extent extent = control().task_extent;
    const auto* from = reinterpret_cast<const ptx::Quad*>(frame_.tasks + (extent.first + index));
    if (const size_t unit = lane_index();
        index < extent.count && unit < sizeof(code::Task) / sizeof(ptx::Quad))
      ptx::async_copy(reinterpret_cast<ptx::Quad*>(&control().tasks[index & 1]) + unit, from + unit,
                      ptx::Eviction::kNormal);
    arrive_after_copies(&control().task_fetched);
  }

  VD_DEVICE static void await_fetch(uint32_t index) {
    if (warp() != kFetchingWarp) return;
    VD_NO_UNROLL
    while (!ptx::barrier_try_wait(&control().task_fetched, index & 1)) {
    }
  }

  template <class Combine>
  VD_DEVICE static float combine_warps(float value, Combine combine) {
    float* partials = control().partials;
    if (lane_index() == 0) partials[warp()] = value;
    sync();
    value = partials[0];
    VD_UNROLL
    for (int other = 1; other < kComputeWarps; ++other) value = combine(value, partials[other]);
    sync();
    return value;
  }

  /// Waits for a phase of `place.full`; with `begun`, for the one after that many. It has no deadline of
  /// its own, because the memory core is then waiting too. After an abort it returns at once: the handler
  /// runs on garbage to its end, so that every warp still passes its barriers.
  VD_DEVICE void await(int cause, Place& place, uint32_t parity, uint32_t begun = 0) const {
    const auto is_current = [&] { return begun == 0 || ptx::load_shared_relaxed(&place.begun) >= begun; };
    // Before sm_90 the loop's test is this one.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
    const bool current = is_current();
    if (ptx::barrier_test(&place.full, parity) && current) [[likely]]
      return;
#endif
    count_time(cause, -1);
    VD_NO_UNROLL
    while (!(is_current() && ptx::barrier_try_wait(&place.full, parity)) && !is_aborted()) {
    }
    count_time(cause, 1);
  }

  VD_DEVICE bool keeps_time() const { return may_trace_ && frame_.task_stamps != nullptr && leads(); }

  VD_DEVICE void count_time(int cause, int sign) const {
    if (keeps_time()) [[unlikely]]
      control().waited_ns[cause] += sign * static_cast<uint32_t>(ptx::global_time_ns());
  }

  VD_DEVICE void begin_stamp(uint32_t index) const {
    if (!keeps_time()) [[likely]]
      return;
    frame_.task_stamps[control().task_extent.first + index].begin = ptx::global_time_ns();
    for (uint32_t& waited : control().waited_ns) waited = 0;
  }

  VD_DEVICE void end_stamp(uint32_t index) const {
    if (!keeps_time()) [[likely]]
      return;
    TaskStamp& stamp = frame_.task_stamps[control().task_extent.first + index];
    stamp.end = ptx::global_time_ns();
    stamp.held_wait = control().waited_ns[0];
    for (int flow = 0; flow < kFlows; ++flow) stamp.chunk_wait[flow] = control().waited_ns[1 + flow];
  }

  const Frame& frame_;
  const bool may_trace_;
};

}  // namespace vdcores::gpu

#include "runtime/cuda/stream.h"
// It needs the streams.
#include "runtime/cuda/stepper.h"
