// The memory core's bulk flow: weights and state, which run ahead as far as the ring allows.
#pragma once

#include "runtime/cuda/prefetcher.h"

namespace vdcores::gpu {

/// One thread, or without bulk copies one warp.
template <Copies How>
class BulkFlow : FlowReader {
 public:
  VD_DEVICE BulkFlow(const Frame& frame, FlowFeatures features) : FlowReader(frame, features, Flow::kBulk) {}

  VD_DEVICE void run() {
    fetch(0);
    VD_NO_UNROLL
    for (; index_ < extent_.count; ++index_) {
      if (index_ % kBulkWindow == 0) await_fetch(index_), fetch(index_ + kBulkWindow);
      const code::Load load = read_by_words(control().bulk_loads[index_ % (2 * kBulkWindow)]);
      if (execute(load)) continue;
      await_fetch(index_ - index_ % kBulkWindow + kBulkWindow);
      return drain();
    }
    if (!watch_compute_core()) drain();
  }

 private:
  static constexpr uint32_t kMostTileSegments = kComputeWarps;

  VD_DEVICE bool prefetches() const { return How == Copies::kBulk && features_.may_prefetch; }

  /// Starts to bring in the window of loads from `first` on. Were it read into registers, the next wait for
  /// any register might be for those too, and the flow would stand still for a microsecond at every load.
  VD_DEVICE void fetch(uint32_t first) const {
    if (first >= extent_.count) return;
    const auto* from = reinterpret_cast<const std::byte*>(frame_.loads + (extent_.first + first));
    auto* to = reinterpret_cast<std::byte*>(&control().bulk_loads[first % (2 * kBulkWindow)]);
    const uint32_t bytes = lesser<uint32_t>(kBulkWindow, extent_.count - first) * sizeof(code::Load);
    ptx::Barrier* fetched = &control().bulk_loads_fetched;
    if constexpr (How == Copies::kBulk) {
      ptx::fence_async_shared();
      ptx::barrier_arrive_expect(fetched, bytes);
      ptx::bulk_copy(to, from, bytes, fetched, ptx::Eviction::kNormal);
    } else {
      ptx::sync_warp();
      copy_by_lanes(to, from, bytes, ptx::Eviction::kNormal);
      arrive_after_copies(fetched);
    }
  }

  VD_DEVICE void await_fetch(uint32_t first) const {
    VD_NO_UNROLL
    while (first < extent_.count &&
           !ptx::barrier_try_wait(&control().bulk_loads_fetched, first / kBulkWindow % 2)) {
    }
  }

  /// Whether every lane that executes loads was successful.
  VD_DEVICE static bool all(bool succeeded) {
    return How == Copies::kBulk ? succeeded : !ptx::any_lane(!succeeded);
  }

  VD_DEVICE bool execute(const code::Load& load) {
    stamp(&LoadStamp::reached);
    prefetcher_.enter(load);
    if (prefetches() && has_local_list(load) && !prefetch_until(load.after)) return false;
    if (!all(await_turn(load.after) && await_counter(load))) return false;
    stamp(&LoadStamp::ready);
    const auto eviction =
        (load.flags & code::Load::kEvictFirst) != 0 ? ptx::Eviction::kFirst : ptx::Eviction::kNormal;
    const bool goes_on = each_run(table_of(load), load, [&](const Run& run) {
      ChunkWalk chunk(frame_, load, run);
      if (is_held(load)) {
        copy_chunk<How>(frame_, table_of(load), load, chunk, eviction, held_data(frame_, load),
                        held_place(load), load.parity);
        return true;
      }
      // Decoding's weights get a loop of their own, without the branches that other loads need.
      if (load.chunk_segments == 1 && !chunk.is_indexed())
        return stream(load, chunk, [&](std::byte* to, Place& place, uint32_t lap) {
          if constexpr (How == Copies::kBulk) {
            begin_landing(place, lap, chunk.bytes());
            ptx::bulk_copy(to, chunk.plain_source(), chunk.bytes(), &place.full, eviction);
          } else {
            copy_by_lanes(to, chunk.plain_source(), chunk.bytes(), eviction);
            ptx::async_copy_hold(&place.full);
            end_landing(place, lap);
          }
        });
      if (features_.has_pairs && chunk.goes_across() && chunk.segments() <= kMostTileSegments &&
          !(eviction == ptx::Eviction::kFirst ? stream_tiles<ptx::Eviction::kFirst>(load, chunk)
                                              : stream_tiles<ptx::Eviction::kNormal>(load, chunk)))
        return false;
      return stream(load, chunk, [&](std::byte* to, Place& place, uint32_t lap) {
        copy_chunk<How>(frame_, table_of(load), load, chunk, eviction, to, place, lap);
      });
    });
    stamp(&LoadStamp::issued);
    if (has_local_list(load)) {
      if constexpr (How == Copies::kByLanes) ptx::sync_warp();
      leave_list(kSmallWarps);
    }
    return goes_on;
  }

  template <class Copy>
  VD_DEVICE bool stream(const code::Load& load, ChunkWalk& chunk, Copy copy) {
    VD_NO_UNROLL
    for (; !chunk.has_ended(); chunk.advance()) {
      Place& place = next_place();
      if (!all(await(WaitCause::kSlot, [&] { return has_room(load, chunk, place); }))) return false;
      copy(next_.data(), place, next_.lap);
      count_issued();
    }
    return true;
  }

  // A wide product's chunk is a copy for each warp, which `stream` issues no faster than memory delivers.
  // This takes the chunks of full width. Once they are urgent, only the ring limits those in flight.
  template <ptx::Eviction Eviction>
  VD_DEVICE bool stream_tiles(const code::Load& load, ChunkWalk& chunk) {
    const uint32_t segments = chunk.segments(), bytes = chunk.spacing();
    VD_NO_UNROLL
    for (bool hurries = false; chunk.is_full_width(); chunk.advance_across()) {
      Place& place = next_place();
      bool goes_on = true;
      if (!hurries) [[unlikely]] {
        goes_on = await(WaitCause::kSlot, [&] { return has_room(load, chunk, place); });
        hurries = is_urgent(load);
      } else if (!ptx::barrier_test(&place.empty, next_.parity() ^ 1)) {
        goes_on =
            await(WaitCause::kSlot, [&] { return ptx::barrier_try_wait(&place.empty, next_.parity() ^ 1); });
      }
      // After an abort a slot may have been released before its last copy landed.
      if (!all(goes_on && !is_aborted())) return false;
      copy_tiles<Eviction>(chunk.origin(), load.pitch, segments, bytes, place);
      count_issued();
    }
    // Landings went uncounted, but all chunks of earlier laps have landed.
    if (in_flight_ >= next_.slots) in_flight_ = next_.slots, landed_ = next_, --landed_.lap;
    return true;
  }

  template <ptx::Eviction Eviction>
  VD_DEVICE void copy_tiles(const std::byte* from, uint32_t pitch, uint32_t segments, uint32_t bytes,
                            Place& place) const {
    std::byte* to = next_.data();
    if constexpr (How == Copies::kBulk) {
      // A branch between two copies takes longer than a copy does.
      const auto copy = [&](uint32_t count) {
        VD_UNROLL
        for (uint32_t i = 0; i < count; ++i, to += bytes, from += pitch)
          ptx::bulk_copy(to, from, bytes, &place.full, Eviction);
      };
      begin_landing(place, next_.lap, segments * bytes);
      if (segments >= 4) copy(4);
      if (segments == kMostTileSegments) return copy(4);
      if (segments % 4 >= 2) copy(2);
      if (segments % 2 != 0) copy(1);
    } else {
      VD_NO_UNROLL
      for (; segments > 0; --segments, to += bytes, from += pitch) copy_by_lanes(to, from, bytes, Eviction);
      ptx::async_copy_hold(&place.full);
      end_landing(place, next_.lap);
    }
  }

  // Memory is idle until `after` tasks have ended and written the list.
  VD_DEVICE bool prefetch_until(uint32_t after) {
    return await(WaitCause::kEarlierTask, [&] {
      if (ptx::load_shared_relaxed(&control().tasks_done) >= after || !prefetcher_.may_lead_further())
        return true;
      count_landed(oldest_has_landed());
      if (in_flight_ == 0) prefetcher_.step(index_, {});
      return false;
    });
  }

  VD_DEVICE void count_issued() {
    next_.step();
    ++in_flight_;
    if (prefetches()) prefetcher_.follow();
  }

  VD_DEVICE bool oldest_has_landed() const {
    return ptx::barrier_test(&control().places[landed_.slot].full, landed_.parity());
  }

  VD_DEVICE void count_landed(bool has_landed) {
    const uint32_t landed = has_landed && in_flight_ > 0 ? 1 : 0;
    landed_.step(landed);
    in_flight_ -= landed;
  }

  VD_DEVICE static bool is_urgent(const code::Load& load) {
    return ptx::load_shared_relaxed(&control().small_loads_begun) >= load.urgent_at;
  }

  // The three reads go out together. Whatever is in flight delays every poll, so the queue is shallower
  // until the compute core has been fed.
  VD_DEVICE bool has_room(const code::Load& load, const ChunkWalk& chunk, Place& place) {
    const bool urgent = is_urgent(load);
    const bool has_landed = oldest_has_landed();
    const bool is_free = ptx::barrier_test(&place.empty, next_.parity() ^ 1);
    count_landed(has_landed);
    if (is_free && in_flight_ < (urgent ? frame_.urgent_in_flight : frame_.ahead_in_flight)) return true;
    // Not while the ring refills from L2: that gains nothing, and costs up to 10% where polls are many.
    const bool leaves_memory_idle = !is_free && (prefetcher_.leads() || in_flight_ == 0);
    if (prefetches() && leaves_memory_idle && prefetcher_.may_lead_further()) prefetcher_.step(index_, chunk);
    return false;
  }

  // The compute core's waits have no deadline, so someone must outlast it.
  VD_DEVICE bool watch_compute_core() const {
    const uint32_t tasks = control().task_extent.count;
    const auto done = [] { return ptx::load_shared_relaxed(&control().tasks_done); };
    VD_NO_UNROLL
    for (uint32_t running = done(); running < tasks; running = done())
      if (!wait_until(frame_, {-1, running}, WaitCause::kLastTask, [&] { return done() > running; }))
        return false;
    return true;
  }

  Cursor landed_ = next_;  // the oldest chunk that is not known to have landed
  uint32_t in_flight_ = 0;
  Prefetcher prefetcher_{frame_, extent_};
};

}  // namespace vdcores::gpu
