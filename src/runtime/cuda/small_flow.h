// The memory core's small flow: activations, which wait for other SMs.
#pragma once

#include "runtime/cuda/copies.h"

namespace vdcores::gpu {

/// Each of three warps walks the whole flow, and serves the slots and held barriers that are its own.
/// A lane polls up to `MostDepth` units at once.
template <int MostDepth>
class SmallFlow : FlowReader {
 public:
  VD_DEVICE SmallFlow(const Frame& frame, FlowFeatures features, bool bulk_copies, int warp)
      : FlowReader(frame, features, Flow::kSmall),
        bulk_copies_(bulk_copies),
        window_(control().small_loads[warp]),
        warp_(warp) {}

  VD_DEVICE void run() {
    uint64_t fetched = fetch(0);
    VD_NO_UNROLL
    for (; index_ < extent_.count; ++index_) {
      if (index_ % kLoadWindow == 0) {
        stash(fetched, window_);
        fetched = fetch(index_ + kLoadWindow);
      }
      if (!execute(window_[index_ % kLoadWindow])) return drain();
    }
    if (is_aborted()) drain();
  }

 private:
  static_assert(kSmallWarps == 3);
  static constexpr uint32_t kEveryThird = 0b1001001001001001;
  static constexpr int kLanesPerLoad = sizeof(code::Load) / sizeof(uint64_t);
  /// What eight polls of every lane read.
  static constexpr uint32_t kPolledBytes = 8 * ptx::kWarpSize * kUnitBytes;

  /// This lane's part of the window of loads from `first` on.
  VD_DEVICE uint64_t fetch(uint32_t first) const {
    const uint32_t load = lane_index() / kLanesPerLoad;
    if (load >= kLoadWindow || first + load >= extent_.count) return 0;
    return reinterpret_cast<const uint64_t*>(frame_.loads + (extent_.first + first))[lane_index()];
  }

  VD_DEVICE static void stash(uint64_t fetched, code::Load* window) {
    ptx::sync_warp();
    if (lane_index() < kLoadWindow * kLanesPerLoad)
      std::memcpy(reinterpret_cast<uint64_t*>(window) + lane_index(), &fetched, sizeof fetched);
    ptx::sync_warp();
  }

  VD_DEVICE bool execute(const code::Load& load) {
    const bool held = is_held(load);
    is_first_chunk_ = true;
    if (has_local_list(load) && ptx::any_lane(!await_turn(load.after))) return false;
    if (features_.has_pairs && (load.flags & code::Load::kPaired) != 0) return execute_with_partner(load);
    // The x of a narrow product gets loops of its own, since the product often waits for every chunk.
    if constexpr (MostDepth >= 8) {
      if (!held && load.flags == 0 && load.segments == 1 && load.row_shift == 0) {
        if (load.link == Link::kPolled && (load.segment_bytes | load.piece_bytes) % kPolledBytes == 0)
          return poll_stream(load);
        if (load.link == Link::kCounter && bulk_copies_) return copy_stream(load);
      }
    }
    const bool goes_on = each_run(table_of(load), load, [&](const Run& run) {
      VD_NO_UNROLL
      for (ChunkWalk chunk(frame_, load, run); !chunk.has_ended(); chunk.advance()) {
        if (is_mine(held ? load.barrier : next_.slot) && !serve(load, run, chunk)) return false;
        if (!held) next_.step();
        is_first_chunk_ = false;
      }
      return true;
    });
    if (is_mine(0)) count_if_first();  // of a load that had no chunks
    if (has_local_list(load)) {
      ptx::sync_warp();
      if (lane_index() == 0) leave_list(ptx::thread_index() / ptx::kWarpSize - kComputeWarps);
    }
    return goes_on;
  }

  VD_DEVICE bool is_mine(uint32_t place) const { return (kEveryThird << warp_ >> place & 1) != 0; }

  VD_DEVICE bool await_room(uint32_t slot, uint32_t lap) const {
    ptx::Barrier& empty = ring_place(slot).empty;
    return await(WaitCause::kSlot, [&] { return ptx::barrier_try_wait(&empty, (lap & 1) ^ 1); });
  }

  /// Calls `serve(source, bytes, may_start)` for this warp's chunks of a load of one segment.
  template <class Serve>
  VD_DEVICE bool each_own_chunk(const code::Load& load, Serve serve) {
    const std::byte* source = ChunkWalk(frame_, load, only_run(load)).plain_source();
    const uint32_t piece_bytes = load.piece_bytes, all_bytes = load.segment_bytes;
    bool has_started = false;
    VD_NO_UNROLL
    for (uint32_t offset = 0; offset < all_bytes; offset += piece_bytes, next_.step()) {
      if (!is_mine(next_.slot)) continue;
      if (offset == 0) stamp(&LoadStamp::reached);
      const auto may_start = [&](bool is_counted) {
        if (has_started) return true;
        has_started = await_turn(load.after) && (!is_counted || await_counter(load));
        if (offset == 0) stamp(&LoadStamp::ready);
        return has_started;
      };
      if (!serve(source + offset, lesser(piece_bytes, all_bytes - offset), may_start)) return false;
      if (offset == 0) count_if_first();
      stamp(&LoadStamp::issued);
    }
    return true;
  }

  /// After an abort a slot may have been released before its last copy landed.
  VD_DEVICE bool await_next_slot() const { return await_room(next_.slot, next_.lap) && !is_aborted(); }

  VD_DEVICE bool copy_stream(const code::Load& load) {
    return each_own_chunk(load, [&](const std::byte* from, uint32_t bytes, auto may_start) {
      Place& place = next_place();
      const bool has_room = await_next_slot();
      ptx::fence_async_shared();  // threads have read or written what this replaces
      if (ptx::any_lane(!(has_room && may_start(true)))) return false;
      if (ptx::elect_one()) {
        begin_landing(place, next_.lap, bytes);
        ptx::bulk_copy(next_.data(), from, bytes, &place.full, ptx::Eviction::kNormal);
      }
      return true;
    });
  }

  VD_DEVICE bool poll_stream(const code::Load& load) {
    return each_own_chunk(load, [&](const std::byte* source, uint32_t bytes, auto may_start) {
      const auto* from = reinterpret_cast<const ptx::Quad*>(source) + lane_index();
      auto* to = reinterpret_cast<ptx::Quad*>(next_.data()) + lane_index();
      const uint32_t units = bytes / kUnitBytes;
      bool goes_on = may_start(false);
      uint32_t unit = 0;
      VD_NO_UNROLL
      for (; goes_on && unit + MostDepth * ptx::kWarpSize <= units; unit += MostDepth * ptx::kWarpSize)
        goes_on = poll_into_next_slot<MostDepth>(from + unit, to + unit);
      if constexpr (MostDepth > 8)
        if (goes_on && unit < units) goes_on = poll_into_next_slot<8>(from + unit, to + unit);
      if (ptx::any_lane(!goes_on)) return false;
      end_landing(next_place(), next_.lap);
      return true;
    });
  }

  /// The first reads go out before the slot is free, so the registers add a chunk to the ring.
  template <int Depth>
  VD_DEVICE bool poll_into_next_slot(const ptx::Quad* from, ptx::Quad* to) const {
    ptx::Quad seen[Depth];
    VD_UNROLL
    for (int i = 0; i < Depth; ++i) seen[i] = ptx::load_relaxed(from + i * ptx::kWarpSize);
    return await_next_slot() && await(WaitCause::kPolledData, [&] {
             uint32_t largest[Depth], of_all = 0;
             VD_UNROLL
             for (int i = 0; i < Depth; ++i) {
               to[i * ptx::kWarpSize] = seen[i];
               of_all = greater(of_all, largest[i] = largest_word(seen[i]));
             }
             if (of_all != kUnwritten) return true;
             VD_UNROLL
             for (int i = 0; i < Depth; ++i)
               if (largest[i] == kUnwritten) seen[i] = ptx::load_relaxed(from + i * ptx::kWarpSize);
             return false;
           });
  }

  VD_DEVICE static uint32_t largest_word(const ptx::Quad& unit) {
    return greater(greater(unit.x, unit.y), greater(unit.z, unit.w));
  }

  VD_DEVICE bool execute_with_partner(const code::Load& load) {
    const uint32_t chunks = ceil_div(load.segment_bytes, load.piece_bytes);
    const Cursor before = next_;
    next_.lap += before.slot > 0 ? 1 : 0;
    next_.slot = 0;
    bool goes_on = true;
    if (ptx::elect_one()) goes_on = end_lap(before) && copy_halves(load, chunks);
    ptx::sync_warp();
    next_.lap += chunks / next_.slots, next_.slot = chunks % next_.slots;
    return !ptx::any_lane(!goes_on);
  }

  /// Fills what is left of a lap with nothing, which puts the partners' rings in step.
  VD_DEVICE bool end_lap(const Cursor& from) const {
    VD_NO_UNROLL
    for (uint32_t slot = from.slot; slot != 0 && slot < from.slots; ++slot) {
      if (!is_mine(slot)) continue;
      if (!await_room(slot, from.lap) || is_aborted()) return false;
      begin_landing(ring_place(slot), from.lap, 0);
    }
    return true;
  }

  /// Each partner brings half of every chunk to both. A lap of a ring is short, so this loop is too.
  VD_DEVICE bool copy_halves(const code::Load& load, uint32_t chunks) {
    const std::byte* source = ChunkWalk(frame_, load, only_run(load)).plain_source();
    const uint32_t piece_bytes = load.piece_bytes, all_bytes = load.segment_bytes;
    const uint32_t is_second = ptx::block_index() % 2, slots = next_.slots;
    if (warp_ >= slots) return true;
    Cursor at = next_;
    at.slot = warp_;
    VD_NO_UNROLL
    for (uint32_t lap_chunk = 0; lap_chunk + at.slot < chunks;) {
      const uint32_t chunk = lap_chunk + at.slot, offset = chunk * piece_bytes;
      const uint32_t bytes = lesser(piece_bytes, all_bytes - offset), mine = is_second * (bytes / 2);
      Place& place = ring_place(at.slot);
      if (chunk == 0) stamp(&LoadStamp::reached);
      if (!await_room(at.slot, at.lap)) return false;
      if (lap_chunk == 0) ptx::fence_async_shared();  // threads may have read or written what this replaces
      if (!meet_partner(at.slot)) return false;
      if (lap_chunk == 0 && !(await_turn(load.after) && await_counter(load))) return false;
      if (is_aborted()) return false;
      if (chunk == 0) stamp(&LoadStamp::ready);
      begin_landing(place, at.lap, bytes);
      ptx::bulk_copy_to_both(at.data() + mine, source + (offset + mine), bytes / 2, &place.full);
      if (chunk == 0) ptx::add_shared_relaxed(&control().small_loads_begun, 1);
      stamp(&LoadStamp::issued);
      if ((at.slot += kSmallWarps) >= slots) at.slot = warp_, ++at.lap, lap_chunk += slots;
    }
    return true;
  }

  /// Tells the partner that a slot is free here, and waits until it is free there.
  VD_DEVICE bool meet_partner(uint32_t slot) {
    ptx::Barrier& barrier = partner_has_room(slot);
    const uint32_t parity = meetings_ >> slot & 1;
    meetings_ ^= 1U << slot;
    ptx::partner_arrive(&barrier);
    return await(WaitCause::kPartner, [&] { return ptx::barrier_try_wait(&barrier, parity); });
  }

  VD_DEVICE void count_if_first() const {
    if (is_first_chunk_ && lane_index() == 0) ptx::add_shared_relaxed(&control().small_loads_begun, 1);
  }

  VD_DEVICE bool serve(const code::Load& load, const Run& run, const ChunkWalk& chunk) {
    if (is_first_chunk_) stamp(&LoadStamp::reached);
    const bool held = is_held(load);
    Place& place = held ? held_place(load) : next_place();
    std::byte* to = held ? held_data(frame_, load) : next_.data();
    const uint32_t lap = held ? load.parity : next_.lap;
    bool goes_on = held || await_room(next_.slot, lap);
    // After an abort a slot may have been released before its last copy landed.
    goes_on = goes_on && await_turn(load.after) && !is_aborted();

    if (load.link == Link::kPolled || load.row_shift != 0) {
      goes_on = goes_on && await_counter(load);
      if (is_first_chunk_) stamp(&LoadStamp::ready);
      goes_on = goes_on && copy_by_threads(load, run, chunk, reinterpret_cast<ptx::Quad*>(to));
      if (ptx::any_lane(!goes_on)) return false;
      end_landing(place, lap);
    } else if (load.link == Link::kLocal) {
      if (ptx::any_lane(!goes_on)) return false;
      if (is_first_chunk_) stamp(&LoadStamp::ready);
      copy_within_core(chunk, to);
      end_landing(place, lap);
    } else {
      ptx::fence_async_shared();  // threads have read or written what this replaces
      goes_on = goes_on && await_counter(load);
      if (ptx::any_lane(!goes_on)) return false;
      if (is_first_chunk_) stamp(&LoadStamp::ready);
      if (held && features_.has_local_tables && is_in_local_table(load)) {
        gather_by_lanes(load, chunk, to, place);
      } else if (!bulk_copies_) {
        copy_chunk<Copies::kByLanes>(frame_, table_of(load), load, chunk, ptx::Eviction::kNormal, to, place,
                                     lap);
      } else if (ptx::elect_one()) {
        copy_chunk<Copies::kBulk>(frame_, table_of(load), load, chunk, ptx::Eviction::kNormal, to, place,
                                  lap);
      }
    }
    count_if_first();
    stamp(&LoadStamp::issued);
    return true;
  }

  /// For many short segments, which one thread would take 0.1 us each to look up and send.
  VD_DEVICE void gather_by_lanes(const code::Load& load, const ChunkWalk& chunk, std::byte* to,
                                 Place& place) const {
    // The lanes of a segment together read a line, or a sector.
    const uint32_t shift = chunk.bytes() >= 8 * kUnitBytes ? 3 : 1, lanes = 1 << shift, lane = lane_index();
    VD_NO_UNROLL
    for (uint32_t segment = lane >> shift; segment < chunk.segments(); segment += ptx::kWarpSize >> shift) {
      const std::byte* from = chunk.source(frame_, table_of(load), load, segment);
      VD_NO_UNROLL
      for (uint32_t byte = (lane & (lanes - 1)) * kUnitBytes; byte < chunk.bytes();
           byte += lanes * kUnitBytes)
        ptx::async_copy(to + (segment * chunk.spacing() + byte), from + byte, ptx::Eviction::kNormal);
    }
    ptx::async_copy_hold(&place.full);
    end_landing(place, load.parity);
  }

  VD_DEVICE void copy_within_core(const ChunkWalk& chunk, std::byte* to) const {
    VD_NO_UNROLL
    for (uint32_t segment = 0; segment < chunk.segments(); ++segment, to += chunk.spacing()) {
      // Held memory has no base in the frame, so this address is an offset into it.
      const auto offset = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(chunk.plain_source(segment)));
      const auto* from =
          reinterpret_cast<const ptx::Quad*>(ptx::shared_memory() + (frame_.held_offset + offset));
      VD_NO_UNROLL
      for (uint32_t unit = lane_index(); unit < chunk.bytes() / kUnitBytes; unit += ptx::kWarpSize)
        reinterpret_cast<ptx::Quad*>(to)[unit] = from[unit];
    }
  }

  /// Goes through registers, so that it can poll and can pick rows out of their groups.
  VD_DEVICE bool copy_by_threads(const code::Load& load, const Run& run, const ChunkWalk& chunk,
                                 ptx::Quad* to) const {
    const int units = static_cast<int>(chunk.bytes() / kUnitBytes),
              segments = static_cast<int>(chunk.segments());
    if (segments == 1 && load.row_shift == 0) {
      const auto* from = reinterpret_cast<const ptx::Quad*>(chunk.source(frame_, table_of(load), load, 0));
      const auto source = [&](int unit) { return from + unit; };
      const auto target = [&](int unit) { return to + unit; };
      if constexpr (MostDepth > 8)
        if (units <= 8 * ptx::kWarpSize) return poll_and_copy<8>(true, units, source, target);
      return poll_and_copy<MostDepth>(true, units, source, target);
    }
    const auto source = [&](int unit) {
      const int segment = segments == 1 ? 0 : unit / units;
      const auto* from =
          reinterpret_cast<const ptx::Quad*>(chunk.picked_source(frame_, table_of(load), load, run, segment));
      return from + ((unit - segment * units) << load.row_shift);
    };
    const auto target = [&](int unit) {
      const int segment = segments == 1 ? 0 : unit / units;
      return to + (unit + segment * (static_cast<int>(chunk.spacing() / kUnitBytes) - units));
    };
    const bool polled = load.link == Link::kPolled;
    // With the fewest registers, four lookups in either of two tables would spill.
    if constexpr (MostDepth <= 4)
      if (features_.has_local_tables) return poll_and_copy<2>(polled, segments * units, source, target);
    return poll_and_copy<4>(polled, segments * units, source, target);
  }

  // The data is its own flag: a word has arrived once it differs from `kUnwritten`. A lane has up to
  // `Depth` reads in flight, and repeats only those that failed.
  template <int Depth, class Source, class Target>
  VD_DEVICE bool poll_and_copy(bool polled, int units, Source source, Target target) const {
    VD_NO_UNROLL
    for (int first = lane_index(); first < units; first += Depth * ptx::kWarpSize) {
      const uint32_t wanted =
          (1U << lesser<uint32_t>(Depth, ceil_div<uint32_t>(units - first, ptx::kWarpSize))) - 1;
      uint32_t missing = wanted;
      ptx::Quad seen[Depth] = {};  // left unset, these would hold registers throughout the kernel
      const bool arrived = await(WaitCause::kPolledData, [&] {
        VD_UNROLL
        for (int i = 0; i < Depth; ++i)
          if ((missing >> i & 1) != 0) seen[i] = ptx::load_relaxed(source(first + i * ptx::kWarpSize));
        missing = 0;
        VD_UNROLL
        for (int i = 0; i < Depth; ++i) missing |= largest_word(seen[i]) == kUnwritten ? 1U << i : 0;
        return missing == 0 || !polled;
      });
      if (!arrived) return false;
      VD_UNROLL
      for (int i = 0; i < Depth; ++i)
        if ((wanted >> i & 1) != 0) *target(first + i * ptx::kWarpSize) = seen[i];
    }
    return true;
  }

  const bool bulk_copies_;
  code::Load* window_;
  const uint32_t warp_;
  uint32_t meetings_ = 0;  // for each slot, the parity of the next with the partner
  bool is_first_chunk_ = true;
};

}  // namespace vdcores::gpu
