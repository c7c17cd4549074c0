// What the two flows have in common: walking a load's chunks, and copying one asynchronously.
#pragma once

#include "runtime/cuda/control.h"

namespace vdcores::gpu {

/// A plain copy reads the small fields as vectors of 16-bit numbers. Where ptxas 13.5 moves those into
/// uniform registers it can lose the last, so they are hidden from it in whole words.
VD_DEVICE code::Load read_by_words(const code::Load& from) {
  struct alignas(code::Load) [[gnu::may_alias]] Words {
    uint32_t all[sizeof(code::Load) / sizeof(uint32_t)];
  };
  Words words = reinterpret_cast<const Words&>(from);
  VD_UNROLL
  for (uint32_t& word : words.all) asm("" : "+r"(word));
  return bit_cast<code::Load>(words);
}

/// Walks the chunks of one run: down its segments, then across them.
class ChunkWalk {
 public:
  ChunkWalk() = default;
  VD_DEVICE ChunkWalk(const Frame& frame, const code::Load& load, const Run& run)
      : bytes_left_(run.count > 0 ? load.segment_bytes : 0),
        count_(run.count),
        pitch_(load.pitch),
        piece_bytes_(load.piece_bytes),
        chunk_segments_(load.chunk_segments) {
    const bool indexed = (load.flags & code::Load::kIndexed) != 0;
    indices_ = indexed ? run.first : kNotIndexed;
    const uint64_t skipped = indexed ? 0 : uint64_t{pitch_} * static_cast<uint32_t>(run.first);
    origin_ = reinterpret_cast<const std::byte*>(reinterpret_cast<uintptr_t>(frame.bases.of[load.base]) +
                                                 load.address + skipped +
                                                 static_cast<uint32_t>(run.column) * load.column_bytes);
  }

  VD_DEVICE bool has_ended() const { return static_cast<int32_t>(bytes_left_) <= 0; }
  VD_DEVICE bool is_indexed() const { return indices_ != kNotIndexed; }
  VD_DEVICE uint32_t segments() const { return lesser(chunk_segments_, count_ - segment_); }
  /// Of each segment.
  VD_DEVICE uint32_t bytes() const { return lesser(piece_bytes_, bytes_left_); }
  /// Between segments in shared memory.
  VD_DEVICE uint32_t spacing() const { return piece_bytes_; }

  /// Where this chunk's part of one of its segments begins.
  VD_DEVICE const std::byte* source(const Frame& frame, const int32_t* table, const code::Load& load,
                                    uint32_t segment) const {
    if (!is_indexed()) return plain_source(segment);
    return origin_ + uint64_t{pitch_} *
                         looked_up(frame, table, load, indices_ + static_cast<int32_t>(segment_ + segment));
  }
  VD_DEVICE const int32_t* indices(const int32_t* table) const { return table + (indices_ + segment_); }
  VD_DEVICE const std::byte* source_at(uint32_t index) const { return origin_ + uint64_t{pitch_} * index; }
  VD_DEVICE const std::byte* plain_source(uint32_t segment = 0) const {
    return origin_ + uint64_t{pitch_} * (segment_ + segment);
  }

  /// The same, for a load that picks single rows out of their groups.
  VD_DEVICE const std::byte* picked_source(const Frame& frame, const int32_t* table, const code::Load& load,
                                           const Run& run, uint32_t segment) const {
    return segment_address(frame, table, load, run, static_cast<int>(segment_ + segment)) +
           ((load.segment_bytes - bytes_left_) << load.row_shift);
  }

  /// Whether every chunk has all the segments, which lie evenly from `origin` on.
  VD_DEVICE bool goes_across() const { return !is_indexed() && count_ <= chunk_segments_; }
  VD_DEVICE const std::byte* origin() const { return origin_; }
  VD_DEVICE bool is_full_width() const { return bytes_left_ >= piece_bytes_; }
  /// `advance`, for a run that goes across.
  VD_DEVICE void advance_across() { origin_ += piece_bytes_, bytes_left_ -= piece_bytes_; }

  VD_DEVICE void advance() {
    segment_ += chunk_segments_;
    const uint32_t across = segment_ < count_ ? 0 : piece_bytes_;
    segment_ = segment_ < count_ ? segment_ : 0;
    origin_ += across;
    bytes_left_ -= across;
  }

 private:
  static constexpr int32_t kNotIndexed = -1;

  const std::byte* origin_ = nullptr;
  int32_t indices_ = kNotIndexed;  // their offset in the step table
  uint32_t segment_ = 0;
  uint32_t bytes_left_ = 0;
  uint32_t count_ = 0, pitch_ = 0, piece_bytes_ = 0, chunk_segments_ = 0;
};

enum class Copies : uint8_t {
  kBulk,     // one thread issues them
  kByLanes,  // 16 bytes at a time, by a whole warp
};

/// Lap `lap` of `place` ends when bulk copies have delivered `bytes`.
VD_DEVICE void begin_landing(Place& place, uint32_t lap, uint32_t bytes) {
  ptx::store_shared_relaxed(&place.begun, lap + 1);
  ptx::barrier_arrive_expect(&place.full, bytes);
}

/// Ends lap `lap` of `place` for a whole warp.
VD_DEVICE void end_landing(Place& place, uint32_t lap) {
  ptx::sync_warp();
  if (lane_index() != 0) return;
  ptx::store_shared_relaxed(&place.begun, lap + 1);
  ptx::barrier_arrive(&place.full);
}

VD_DEVICE void copy_by_lanes(std::byte* to, const std::byte* from, uint32_t bytes, ptx::Eviction eviction) {
  constexpr int kWarpBytes = ptx::kWarpSize * kUnitBytes, kBurstBytes = ptx::kBurstCopies * kWarpBytes;
  const int mine = lane_index() * kUnitBytes;
  int left = static_cast<int>(bytes);
  to += mine, from += mine;
  VD_NO_UNROLL
  for (; left >= kBurstBytes; left -= kBurstBytes, to += kBurstBytes, from += kBurstBytes)
    ptx::async_copy_burst(to, from, eviction);
  VD_NO_UNROLL
  for (; left > mine; left -= kWarpBytes, to += kWarpBytes, from += kWarpBytes)
    ptx::async_copy(to, from, eviction);
}

/// Starts the bulk copies of a chunk of a few indexed segments, unless an index is carried. Looking them up
/// one after another, a thread would be slower than memory.
VD_DEVICE bool copy_pages(const int32_t* table, const code::Load& load, const ChunkWalk& chunk,
                          ptx::Eviction eviction, std::byte* to, Place& place) {
  constexpr uint32_t kMost = 4;
  const uint32_t segments = chunk.segments();
  int32_t pages[kMost];
  VD_UNROLL
  for (uint32_t i = 0; i < kMost; ++i) pages[i] = i < segments ? chunk.indices(table)[i] : 0;
  if (segments > kMost || (pages[0] | pages[1] | pages[2] | pages[3]) < 0) return false;
  VD_UNROLL
  for (uint32_t i = 0; i < kMost; ++i, to += chunk.spacing()) {
    if (i > 0 && i == segments) break;
    ptx::bulk_copy(to, chunk.source_at(lesser<uint32_t>(pages[i], load.last_segment)), chunk.bytes(),
                   &place.full, eviction);
  }
  return true;
}

/// Starts to copy the current chunk to `to`. Its landing completes lap `lap` of `place`.
template <Copies How>
VD_DEVICE void copy_chunk(const Frame& frame, const int32_t* table, const code::Load& load,
                          const ChunkWalk& chunk, ptx::Eviction eviction, std::byte* to, Place& place,
                          uint32_t lap) {
  const uint32_t segments = chunk.segments(), bytes = chunk.bytes(), spacing = chunk.spacing();
  if constexpr (How == Copies::kBulk) {
    begin_landing(place, lap, segments * bytes);
    if (chunk.is_indexed() && copy_pages(table, load, chunk, eviction, to, place)) return;
    uint32_t segment = 0;
    VD_NO_UNROLL
    for (; !chunk.is_indexed() && segment + 4 <= segments; segment += 4) {
      VD_UNROLL
      for (uint32_t i = 0; i < 4; ++i)
        ptx::bulk_copy(to + (segment + i) * spacing, chunk.plain_source(segment + i), bytes, &place.full,
                       eviction);
    }
    VD_NO_UNROLL
    for (; segment < segments; ++segment)
      ptx::bulk_copy(to + segment * spacing, chunk.source(frame, table, load, segment), bytes, &place.full,
                     eviction);
  } else {
    VD_NO_UNROLL
    for (uint32_t segment = 0; segment < segments; ++segment, to += spacing)
      copy_by_lanes(to, chunk.source(frame, table, load, segment), bytes, eviction);
    ptx::async_copy_hold(&place.full);
    end_landing(place, lap);
  }
}

/// A block must not end while copies into its memory are in flight, as they may be after an abort.
VD_DEVICE void drain_copies(bool has_partner) {
  if (has_partner) return;  // its half of a chunk may never come; see `leave_partner`
  VD_NO_UNROLL
  for (Place& place : control().places) {
    VD_NO_UNROLL
    for (uint32_t begun = 0; (begun = ptx::load_shared_relaxed(&place.begun)) > 0;)
      if (ptx::barrier_test(&place.full, (begun - 1) & 1)) break;
  }
}

/// The memory core's warps call this last, so that neither partner ends while the other may still write to
/// it. After an abort, the copies that either has begun get far more time than they take.
VD_DEVICE void leave_partner() {
  constexpr uint32_t kLongestCopyNs = 1'000'000;
  ptx::partner_arrive(&control().partner_has_left);
  VD_NO_UNROLL
  while (!ptx::barrier_try_wait(&control().partner_has_left, 0)) {
  }
  if (!is_aborted()) return;
  VD_NO_UNROLL
  for (const uint64_t end = ptx::global_time_ns() + kLongestCopyNs; ptx::global_time_ns() < end;)
    ptx::sleep_ns(kLongestCopyNs);
}

VD_DEVICE bool is_held(const code::Load& load) { return load.barrier != code::kNoBarrier; }
VD_DEVICE Place& held_place(const code::Load& load) {
  return control().places[kFirstHeldPlace + load.barrier];
}
VD_DEVICE std::byte* held_data(const Frame& frame, const code::Load& load) {
  return ptx::shared_memory() + (frame.held_offset + load.held_offset);
}

/// What a kernel's flows are compiled for. It passes constants, so the code for the rest is left out.
struct FlowFeatures {
  bool may_trace;
  bool has_local_tables;
  bool has_pairs;
  bool may_prefetch;
};

/// A position in a flow.
class FlowReader {
 protected:
  VD_DEVICE FlowReader(const Frame& frame, FlowFeatures features, Flow flow)
      : frame_(frame),
        features_(features),
        flow_(static_cast<int>(flow)),
        extent_(frame.cores[ptx::block_index()].flows[flow_]),
        next_(Cursor::start_of(frame, flow)) {}

  template <class IsDone>
  VD_DEVICE bool await(WaitCause cause, IsDone is_done) const {
    return wait_until(frame_, {flow_, index_}, cause, is_done);
  }

  VD_DEVICE bool await_turn(uint32_t after) const {
    return await(WaitCause::kEarlierTask,
                 [&] { return ptx::load_shared_acquire(&control().tasks_done) >= after; });
  }

  VD_DEVICE bool await_counter(const code::Load& load) {
    if (load.link != Link::kCounter || load.counter == acquired_) return true;
    const uint32_t* word = counter_word(frame_, load.counter);
    const uint32_t target = counter_target(frame_, load);
    // An acquire empties L1, where the step table is, so there is only one.
    if (!await(WaitCause::kCounter, [&] { return has_reached(ptx::load_relaxed(word), target); }))
      return false;
    ptx::acquire(word);
    acquired_ = load.counter;
    ptx::fence_async_global();
    return true;
  }

  VD_DEVICE const int32_t* table_of(const code::Load& load) const {
    return features_.has_local_tables
               ? vdcores::table_of(frame_, ptx::shared_memory() + frame_.held_offset, load)
               : frame_.table;
  }

  VD_DEVICE bool has_local_list(const code::Load& load) const {
    return features_.has_local_tables && is_in_local_table(load) && (load.flags & code::Load::kListed) != 0;
  }

  /// Lets the current load's task end; see `Core::Streams`. `warp` counts from the small flow's first.
  VD_DEVICE void leave_list(int warp) const {
    ptx::store_shared_release(&control().lists_left[warp], index_ + 1);
  }

  VD_DEVICE void drain() const { drain_copies(features_.has_pairs && frame_.has_pairs); }

  VD_DEVICE Place& ring_place(uint32_t slot) const { return control().places[flow_ * kMaxSlots + slot]; }
  VD_DEVICE Place& next_place() const { return ring_place(next_.slot); }

  /// All lanes store, since a flag for the one that leads would take a register throughout.
  VD_DEVICE void stamp(uint64_t LoadStamp::* moment) const {
    if (features_.may_trace && frame_.load_stamps != nullptr) [[unlikely]]
      frame_.load_stamps[extent_.first + index_].*moment = ptx::global_time_ns();
  }

  const Frame& frame_;
  const FlowFeatures features_;
  const int flow_;
  const code::Extent extent_;
  uint32_t index_ = 0;  // of the current load
  Cursor next_;

 private:
  uint32_t acquired_ = code::kNoCounter;
};

}  // namespace vdcores::gpu
