// The compute core's end of a ring. Part of compute_core.h.
#pragma once

namespace vdcores::gpu {

/// A warp's hold on a slot that warpgroup products are reading, or on none.
class Loan {
 public:
  Loan() = default;
  VD_DEVICE explicit Loan(int place) : place_(place) {}

  /// Releases the slot, once the products have ended.
  VD_DEVICE void end() {
    if constexpr (!ptx::kWarpgroupsReadAsync) {
      ptx::fence_async_shared();
      ptx::sync_warp();
    }
    if (place_ >= 0) ptx::barrier_arrive(&control().places[place_].empty);
    place_ = -1;
  }

 private:
  int place_ = -1;  // in the one lane that arrives for the warp
};

/// Each warp has its own position in the stream. A slot is free again when all eight have released it.
template <class T>
class Core::Stream {
 public:
  using Element = T;
  static constexpr PortKind kKind = PortKind::kStream;

  VD_DEVICE Stream(Core& core, const code::Input& input)
      : core_(core),
        input_(input),
        flow_(static_cast<int>(input.flow)),
        lane_(lane_index()),
        at_(kept_cursor(uniform_warp())) {
    if (input.rows < 0) [[unlikely]] {
      runs_ = RunList(core.frame_.table, input.offset, input.run_word);
    } else {
      rows_ = input.rows;
      left_ = static_cast<int>(input.offset);
    }
  }

  /// Of a range that no list gathers, and that comes on `flow`.
  VD_DEVICE Stream(Core& core, const code::Input& input, Flow flow)
      : core_(core),
        input_(input),
        flow_(static_cast<int>(flow)),
        lane_(lane_index()),
        at_(kept_cursor(uniform_warp())),
        rows_(input.rows),
        left_(static_cast<int>(input.offset)) {}

  /// Of one run of a local list.
  VD_DEVICE Stream(Core& core, const code::Input& input, const Run& run)
      : core_(core),
        input_(input),
        flow_(static_cast<int>(input.flow)),
        lane_(lane_index()),
        at_(kept_cursor(uniform_warp())) {
    open(run);
  }

  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  VD_DEVICE ~Stream() { close(); }

  /// Skips all that is left. A handler that calls this early has the stream's registers for what follows.
  VD_DEVICE void close() {
    if (is_closed_) return;
    is_closed_ = true;
    // A stream that has been read to its end passes with one branch.
    VD_NO_UNROLL
    while (!empty() || !runs_.empty()) {
      skip_rest();
      if (runs_.empty()) [[likely]]
        break;
      open(runs_.pop(core_.frame_.table, input_.record_words));
    }
    ptx::sync_warp();
    if (input_.load != code::kNoLoad && lane_ == 0) kept_cursor(warp()) = at_;
  }

  VD_DEVICE int rows() const { return rows_; }
  VD_DEVICE int cols() const { return input_.cols; }
  VD_DEVICE int chunk_rows() const { return input_.chunk_rows; }
  VD_DEVICE int chunk_cols() const { return input_.chunk_cols; }
  /// If not, threads write the chunks, and a fence must come before the tensor cores read them in place.
  VD_DEVICE bool comes_in_bulk() const { return input_.in_bulk; }
  VD_DEVICE bool empty() const { return left_ == 0; }
  VD_DEVICE int slots() const { return static_cast<int>(at_.slots); }

  VD_DEVICE void next_run() {
    skip_rest();
    open(runs_.pop(core_.frame_.table, input_.record_words));
  }

  /// The same without reading the list or dividing, for a handler that knows the chunks of all its runs. Its
  /// tiles then have no size.
  VD_DEVICE void next_run(int chunks) {
    release_tile();
    runs_ = {};
    left_ = chunks;
  }

  /// Waits for the current chunk. Row groups lie in it `chunk_cols()` wide.
  VD_DEVICE const T* front() const {
    core_.await(1 + flow_, place(at_), at_.parity(), has_skipped_ ? at_.lap + 1 : 0);
    return reinterpret_cast<const T*>(at_.data());
  }

  /// Waits for a later chunk, which is less than a lap ahead.
  VD_DEVICE const T* ahead(int chunks) const {
    Cursor at = at_;
    at.advance(chunks);
    core_.await(1 + flow_, place(at), at.parity(), has_skipped_ ? at.lap + 1 : 0);
    return reinterpret_cast<const T*>(at.data());
  }
  VD_DEVICE int left() const { return left_; }

  /// Whether `front` would surely not wait.
  VD_DEVICE bool has_come() const {
    return ptx::barrier_test(&place(at_).full, at_.parity()) && !has_skipped_;
  }

  /// Releases the current chunk, for which this warp has waited.
  VD_DEVICE void pop() {
    release(at_, 1);
    at_.step();
    --left_;
  }

  /// The current chunk, for which this warp has waited.
  VD_DEVICE const T* landed() const { return reinterpret_cast<const T*>(at_.data()); }

  /// Passes the current chunk, which only warpgroup products read, and keeps its slot until they have.
  VD_DEVICE Loan lend() {
    const Loan loan(lane_ == 0 ? flow_ * kMaxSlots + static_cast<int>(at_.slot) : -1);
    at_.step();
    --left_;
    return loan;
  }

  /// Passes the empty chunks with which a paired load begins.
  VD_DEVICE void skip_to_first_slot() {
    VD_NO_UNROLL
    for (; at_.slot != 0; at_.step()) front(), release(at_, 1);
  }

  VD_DEVICE void skip_rest() {
    VD_NO_UNROLL
    for (; !empty(); pop()) front();
  }

  /// Passes just enough chunks for other warps to get all of theirs. A warp that needs no more calls this
  /// or `skip_rest` before it waits for the others.
  VD_DEVICE void make_way() {
    VD_NO_UNROLL
    for (; left_ > static_cast<int>(at_.slots); pop()) front();
  }

  VD_DEVICE bool has_next() const { return left_ > (is_showing_ ? 1 : 0); }

  /// For a handler that has used all it reads of a chunk when it releases that. The fence which it then does
  /// without would wait for its stores to global memory.
  VD_DEVICE void release_without_fences() { needs_fences_ = false; }

  VD_DEVICE void release_tile() {
    if (is_showing_) pop();
    is_showing_ = false;
  }

  VD_DEVICE Tile<T> next() {
    release_tile();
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

  /// Passes what is left of the run, which other warps wait for and release.
  VD_DEVICE void leave_to_others() {
    at_.advance(left_);
    has_skipped_ = true;
    left_ = 0;
  }

  /// Deals the run's chunks in turn to the first `teams` teams of `Warps` neighbouring warps. A warp
  /// calls `f(index, chunk, release)` for each of its team's, and `f` calls `release()` once. With a `Crew`
  /// of four warps, the teams are in this warpgroup, and the other calls `leave_to_others`.
  template <int Warps, int Crew = kComputeWarps, class F>
  VD_DEVICE void deal(int teams, F f) {
    const int team = (Crew < kComputeWarps ? uniform_warp() % Crew : uniform_warp()) / Warps,
              end = team < teams ? left_ : 0;
    Cursor mine = at_;
    mine.advance(team);
    leave_to_others();
    VD_NO_UNROLL
    for (int index = team; index < end; index += teams) {
      core_.await(1 + flow_, place(mine), mine.parity(), mine.lap + 1);
      f(index, reinterpret_cast<const T*>(mine.data()), [&] { release(mine, kComputeWarps / Warps); });
      mine.advance(teams);
    }
  }

  /// One warp's way through a run of which it takes only some chunks.
  class Dealt {
   public:
    VD_DEVICE Dealt(const Stream& stream, const Cursor& at) : stream_(stream), at_(at) {}

    VD_DEVICE void skip(int chunks) { at_.advance(chunks); }
    /// The same without a branch, for up to a lap.
    VD_DEVICE void step(int chunks) { at_.step(chunks); }
    /// The same way from the next chunk on, or from this one.
    VD_DEVICE Dealt after(bool steps) const {
      Cursor at = at_;
      if (steps) at.step();
      return {stream_, at};
    }
    VD_DEVICE const T* front() const {
      stream_.core_.await(1 + stream_.flow_, stream_.place(at_), at_.parity(), at_.lap + 1);
      return landed();
    }
    /// The current chunk, once this warp has waited for it or met one that has.
    VD_DEVICE const T* landed() const { return reinterpret_cast<const T*>(at_.data()); }
    /// Releases the current chunk, and perhaps the one after it, in the name of so many of the eight warps.
    VD_DEVICE void release(int warps, bool also_after = false) const {
      stream_.release(after(also_after && stream_.lane_ >= warps).at_, also_after ? 2 * warps : warps);
    }

   private:
    const Stream& stream_;
    Cursor at_;
  };

  /// Leaves it to the handler which warps take which chunks of the run. Each must be taken.
  VD_DEVICE Dealt deal_run() {
    const Dealt dealt(*this, at_);
    leave_to_others();
    return dealt;
  }

  /// The same for a stream of one run, which it closes.
  VD_DEVICE Dealt deal_freely() {
    const Dealt dealt = deal_run();
    close();
    return dealt;
  }

  /// As `deal` for a run of up to one chunk for each team, without a loop around `f(chunk, release)`.
  template <int Warps, class F>
  VD_DEVICE void deal_one(F f) {
    Cursor mine = at_;
    const int team = uniform_warp() / Warps;
    mine.advance(team);
    const bool has_chunk = team < left_;
    leave_to_others();
    if (!has_chunk) return;
    core_.await(1 + flow_, place(mine), mine.parity(), mine.lap + 1);
    f(reinterpret_cast<const T*>(mine.data()), [&] { release(mine, kComputeWarps / Warps); });
  }

 private:
  friend class Stepper;

  VD_DEVICE Cursor& kept_cursor(int warp) const { return control().cursors[warp][flow_]; }
  VD_DEVICE Place& place(const Cursor& cursor) const {
    return control().places[flow_ * kMaxSlots + cursor.slot];
  }

  /// Arrives for `warps` warps. The fence orders this warp's reads before the bulk copy that refills the
  /// slot. The small flow often polls instead, so it fences for itself when it does not.
  VD_DEVICE void release(const Cursor& cursor, int warps) const {
    if (flow_ == static_cast<int>(Flow::kBulk) && needs_fences_) ptx::fence_async_shared();
    ptx::sync_warp();
    if (lane_ < warps) ptx::barrier_arrive(&place(cursor).empty);
  }

  VD_DEVICE void open(const Run& run) {
    is_showing_ = false;
    row_ = col_ = 0;
    rows_ = run.count << input_.group_shift;
    left_ = rows_ <= chunk_rows() ? lesser(rows_, 1) : ceil_div(rows_, chunk_rows());
    if (cols() > chunk_cols()) left_ *= ceil_div(cols(), chunk_cols());
  }

  Core& core_;
  const code::Input& input_;
  const int flow_, lane_;
  Cursor at_;
  RunList runs_;
  int rows_ = 0;              // of the current run
  int left_ = 0;              // its chunks that this warp has not passed
  bool has_skipped_ = false;  // so this warp cannot tell a lap by its parity alone
  bool is_showing_ = false;   // `next` has handed out the current chunk
  bool is_closed_ = false;
  bool needs_fences_ = true;
  int row_ = 0, col_ = 0;  // of the next tile
};

/// After a run that was dealt, the warps must meet before they begin the next, as they would between tasks.
template <class T>
class Core::Streams {
 public:
  using Element = T;
  static constexpr PortKind kKind = PortKind::kStream;

  VD_DEVICE Streams(Core& core, const code::Input& input) : core_(core), input_(input) {}

  Streams(const Streams&) = delete;
  Streams& operator=(const Streams&) = delete;

  VD_DEVICE ~Streams() {
    VD_NO_UNROLL
    while (taken_ < head().count) next();
    // A warp of the flow that has no chunk to deliver may still be reading the list. The task keeps it in
    // place.
    if (uniform_warp() != kComputeWarps - 1) return;
    const uint32_t* left =
        &control()
             .lists_left[input_.flow == Flow::kBulk ? kSmallWarps : lesser(lane_index(), kSmallWarps - 1)];
    VD_NO_UNROLL
    while (ptx::any_lane(ptx::load_shared_acquire(left) <= input_.load && !is_aborted())) {
    }
  }

  VD_DEVICE Stream<T> next() {
    ptx::sync_warp();  // one lane has kept the cursor of the stream before
    const int32_t* run = table() + head().offset + taken_++ * input_.record_words + input_.run_word;
    return {core_, input_, Run{run[0], run[1], run[2]}};
  }

  /// One stream for all runs, each of which the handler opens with `next_run(chunks)`.
  VD_DEVICE Stream<T> joined() {
    taken_ = INT32_MAX;
    return {core_, input_, Run{}};
  }

 private:
  VD_DEVICE const int32_t* table() const {
    return reinterpret_cast<const int32_t*>(ptx::shared_memory() + core_.frame_.held_offset + input_.offset);
  }
  VD_DEVICE ListHead head() const { return {table()[~input_.rows], table()[~input_.rows + 1]}; }

  Core& core_;
  const code::Input& input_;
  int taken_ = 0;  // all else is read anew for each run, since registers are scarce
};

}  // namespace vdcores::gpu
