// The compute core: eight warps that run one handler after another.
#pragma once

#include "runtime/cuda/control.h"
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

  template <class T>
  class Stream;

  VD_DEVICE explicit Core(const Frame& frame) : frame_(frame) {}

  VD_DEVICE static int warp() {
    return static_cast<int>(static_cast<unsigned>(ptx::thread_index()) / ptx::kWarpSize);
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
    for (int i = warp(); i < count; i += kComputeWarps) f(team, i);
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

  template <class T>
  VD_DEVICE Tile<T> held(const code::Input& input) const {
    if (input.barrier != code::kNoBarrier) {
      ptx::Barrier* full = &control().full[kFirstHeldPlace + input.barrier];
      await(WaitCause::kHeld, [&] { return ptx::barrier_try_wait(full, input.parity); });
    }
    return packed_tile<T>(ptx::shared_memory() + frame_.held_offset + input.offset, input.rows, input.cols,
                          input.group_shift);
  }

  template <class Handlers>
  VD_DEVICE void run() {
    const code::Extent extent = frame_.cores[ptx::block_index()].tasks;
    if (extent.count == 0) return;
    const code::Task* next = frame_.tasks + extent.first;
    stash(fetch(next), 0);
    sync();
    VD_NO_UNROLL
    for (uint32_t index = 0; index < extent.count; ++index) {
      // The next task is fetched while this one runs.
      const uint32_t fetched = index + 1 < extent.count ? fetch(++next) : 0;
      const code::Task& task = control().tasks[index & 1];
      begin_stamp(extent.first + index);
      dispatch(Handlers{}, *this, task);
      stash(fetched, (index + 1) & 1);
      const uint32_t signal = task.signal;
      if (ptx::sync_threads_any(kComputeBarrier, kComputeThreads, is_aborted())) return;
      // Different warps, so that neither waits for the other's fence.
      if (ptx::thread_index() == kComputeThreads - 1)
        ptx::store_shared_release(&control().tasks_done, index + 1);
      if (ptx::thread_index() == kComputeThreads - 1 - ptx::kWarpSize && signal != code::kNoCounter)
        ptx::add_release(counter_word(frame_, signal), 1);
      end_stamp(extent.first + index);
    }
  }

 private:
  static constexpr int kTaskWords = sizeof(code::Task) / sizeof(uint32_t);

  VD_DEVICE static uint32_t fetch(const code::Task* task) {
    return ptx::thread_index() < kTaskWords ? reinterpret_cast<const uint32_t*>(task)[ptx::thread_index()]
                                            : 0;
  }

  VD_DEVICE static void stash(uint32_t word, uint32_t buffer) {
    if (ptx::thread_index() < kTaskWords)
      reinterpret_cast<uint32_t*>(&control().tasks[buffer])[ptx::thread_index()] = word;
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

  /// After an abort this returns at once. The handler then runs on garbage to its end, so that every
  /// warp still passes its barriers.
  template <class IsDone>
  VD_DEVICE void await(WaitCause cause, IsDone is_done) const {
    const bool timed = frame_.task_stamps != nullptr;
    const auto start = timed ? static_cast<uint32_t>(ptx::global_time_ns()) : 0;
    VD_NO_UNROLL
    for (Patience patience; !is_done();)
      if (!patience.lasts(frame_, {-1, ptx::load_shared_relaxed(&control().tasks_done)}, cause)) break;
    if (timed && leads())
      control().waited_ns[static_cast<int>(cause) - static_cast<int>(WaitCause::kHeld)] +=
          static_cast<uint32_t>(ptx::global_time_ns()) - start;
    ptx::sync_warp();
  }

  VD_DEVICE void begin_stamp(uint32_t position) const {
    if (frame_.task_stamps == nullptr || !leads()) return;
    frame_.task_stamps[position].begin = ptx::global_time_ns();
    for (uint32_t& waited : control().waited_ns) waited = 0;
  }

  VD_DEVICE void end_stamp(uint32_t position) const {
    if (frame_.task_stamps == nullptr || !leads()) return;
    TaskStamp& stamp = frame_.task_stamps[position];
    stamp.end = ptx::global_time_ns();
    stamp.held_wait = control().waited_ns[0];
    for (int flow = 0; flow < kFlows; ++flow) stamp.chunk_wait[flow] = control().waited_ns[1 + flow];
  }

  const Frame& frame_;
};

/// Each warp has its own position in the stream. A slot is free again when all eight have released it.
template <class T>
class Core::Stream {
 public:
  using Element = T;
  static constexpr PortKind kKind = PortKind::kStream;

  VD_DEVICE Stream(Core& core, const code::Input& input)
      : core_(core), input_(input), is_bulk_(input.flow == Flow::kBulk), at_(kept_cursor()) {
    if (input.rows < 0) {
      runs_ = RunList(core.frame_.table, input.offset, input.record_words, input.run_word);
    } else {
      rows_ = input.rows;
      left_ = static_cast<int>(input.offset);
    }
  }

  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  VD_DEVICE ~Stream() {
    skip_rest();
    VD_NO_UNROLL
    while (!runs_.empty()) {
      open(runs_.pop());
      skip_rest();
    }
    ptx::sync_warp();
    if (input_.load != code::kNoLoad && lane_index() == 0) kept_cursor() = at_;
  }

  VD_DEVICE int rows() const { return rows_; }
  VD_DEVICE int cols() const { return input_.cols; }
  VD_DEVICE int chunk_rows() const { return input_.chunk_rows; }
  VD_DEVICE int chunk_cols() const { return input_.chunk_cols; }
  VD_DEVICE bool empty() const { return left_ == 0; }

  VD_DEVICE void next_run() {
    skip_rest();
    open(runs_.pop());
  }

  /// Waits for the current chunk. Row groups lie in it `chunk_cols()` wide.
  VD_DEVICE const T* front() const {
    ptx::Barrier* full = &control().full[place(at_)];
    core_.await(cause(), [&] { return ptx::barrier_try_wait(full, at_.lap & 1); });
    return data(at_);
  }

  /// Releases the current chunk, for which this warp has waited.
  VD_DEVICE void pop() {
    release(at_, 1);
    at_.advance(1, ring().slots);
    --left_;
  }

  VD_DEVICE void skip_rest() {
    VD_NO_UNROLL
    for (; !empty(); pop()) front();
  }

  VD_DEVICE bool has_next() const { return left_ > (is_showing_ ? 1 : 0); }

  VD_DEVICE Tile<T> next() {
    if (is_showing_) pop();
    is_showing_ = true;
    Tile<T> tile =
        packed_tile<T>(reinterpret_cast<const std::byte*>(front()), 0, chunk_cols(), input_.group_shift);
    tile.first_row = row_;
    tile.first_col = col_;
    tile.rows = lesser(chunk_rows(), rows() - row_);
    tile.cols = lesser(chunk_cols(), cols() - col_);
    row_ += chunk_rows();
    if (row_ >= rows()) row_ = 0, col_ += chunk_cols();
    return tile;
  }

  /// Deals the run's chunks in turn to the first `teams` teams of `Warps` neighbouring warps. A warp
  /// calls `f(index, chunk, release)` for each of its team's, and `f` calls `release()` once.
  template <int Warps, class F>
  VD_DEVICE void deal(int teams, F f) {
    const int team = warp() / Warps;
    Cursor mine = at_;
    mine.advance(team, ring().slots);
    VD_NO_UNROLL
    for (int index = team; team < teams && index < left_; index += teams) {
      const uint32_t slot = place(mine);
      core_.await(cause(), [&] {
        return ptx::load_shared_relaxed(&control().begun[slot]) > mine.lap &&
               ptx::barrier_try_wait(&control().full[slot], mine.lap & 1);
      });
      f(index, data(mine), [&] { release(mine, kComputeWarps / Warps); });
      mine.advance(teams, ring().slots);
    }
    at_.advance(left_, ring().slots);
    left_ = 0;
  }

 private:
  VD_DEVICE Cursor& kept_cursor() const { return control().cursors[warp()][is_bulk_ ? 0 : 1]; }
  VD_DEVICE const RingFrame& ring() const { return core_.frame_.rings[is_bulk_ ? 0 : 1]; }
  VD_DEVICE WaitCause cause() const { return is_bulk_ ? WaitCause::kBulkChunk : WaitCause::kSmallChunk; }
  VD_DEVICE uint32_t place(Cursor cursor) const { return (is_bulk_ ? 0 : kMaxSlots) + cursor.slot; }
  VD_DEVICE const T* data(Cursor cursor) const {
    return reinterpret_cast<const T*>(ptx::shared_memory() +
                                      (ring().offset + cursor.slot * ring().slot_bytes));
  }

  /// Arrives for `warps` warps. The fence orders this warp's reads before the copy that refills the slot.
  VD_DEVICE void release(Cursor cursor, int warps) const {
    ptx::fence_async_shared();
    ptx::sync_warp();
    if (lane_index() < warps) ptx::barrier_arrive(&control().empty[place(cursor)]);
  }

  VD_DEVICE void open(const Run& run) {
    is_showing_ = false;
    row_ = col_ = 0;
    rows_ = run.count << input_.group_shift;
    left_ = ceil_div(rows_, chunk_rows());
    if (cols() > chunk_cols()) left_ *= ceil_div(cols(), chunk_cols());
  }

  Core& core_;
  const code::Input& input_;
  const bool is_bulk_;
  Cursor at_;
  RunList runs_;
  int rows_ = 0;             // of the current run
  int left_ = 0;             // its chunks that this warp has not passed
  bool is_showing_ = false;  // `next` has handed out the current chunk
  int row_ = 0, col_ = 0;    // of the next tile
};

}  // namespace vdcores::gpu
