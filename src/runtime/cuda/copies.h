// The ways in which a warp of the memory core moves one chunk into shared memory.
#pragma once

#include "runtime/cuda/control.h"

namespace vdcores::gpu {

/// The part of a run that fills one slot, or all of a held range.
struct Chunk {
  uint32_t first_segment = 0;
  uint32_t first_byte = 0;  // of each segment

  VD_DEVICE bool is_within(const code::Load& load, const Run& run) const {
    return first_byte < load.segment_bytes && run.count > 0;
  }
  VD_DEVICE uint32_t segments(const code::Load& load, const Run& run) const {
    return lesser<uint32_t>(load.chunk_segments, run.count - first_segment);
  }
  VD_DEVICE uint32_t bytes(const code::Load& load) const {
    return lesser(load.piece_bytes, load.segment_bytes - first_byte);
  }
  VD_DEVICE const std::byte* source(const Frame& frame, const code::Load& load, const Run& run,
                                    uint32_t segment) const {
    return segment_address(frame, load, run, static_cast<int>(first_segment + segment)) +
           (first_byte << load.row_shift);
  }
  VD_DEVICE void advance(const code::Load& load, const Run& run) {
    first_segment += load.chunk_segments;
    if (first_segment < static_cast<uint32_t>(run.count)) return;
    first_segment = 0;
    first_byte += load.piece_bytes;
  }
};

/// One chunk on its way. Each of the copies is warp-wide, and completes the phase of `full`.
struct Transfer {
  const Frame& frame;
  const code::Load& load;
  const Run& run;
  Chunk chunk;
  std::byte* to;
  ptx::Barrier* full;

  VD_DEVICE void copy_asynchronously() const {
    const ptx::Eviction eviction =
        (load.flags & code::Load::kEvictFirst) != 0 ? ptx::Eviction::kFirst : ptx::Eviction::kNormal;
    if (load.link == Link::kLocal) {
      copy_within_core();
    } else if (frame.bulk_copies) {
      copy_in_bulk(eviction);
    } else {
      copy_by_units(eviction);
    }
  }

  /// Goes through registers, so that it can poll and can pick rows out of their groups.
  VD_DEVICE void copy_by_threads(Waiter waiter) const {
    constexpr int kDeep = 16, kShallow = 4;
    const uint32_t units = chunk.bytes(load) / kUnitBytes, segments = chunk.segments(load, run);
    auto* target = reinterpret_cast<ptx::Quad*>(to);
    if (segments == 1 && load.row_shift == 0) {
      const auto* source = reinterpret_cast<const ptx::Quad*>(chunk.source(frame, load, run, 0));
      const auto from = [&](int unit) { return source + unit; };
      const auto into = [&](int unit) { return target + unit; };
      if (units <= kDeep / 2 * ptx::kWarpSize) {
        poll_and_copy<kDeep / 2>(waiter, units, from, into);
      } else {
        poll_and_copy<kDeep>(waiter, units, from, into);
      }
    } else {
      poll_and_copy<kShallow>(
          waiter, segments * units,
          [&](uint32_t unit) {
            const auto* source =
                reinterpret_cast<const ptx::Quad*>(chunk.source(frame, load, run, unit / units));
            return source + (unit % units << load.row_shift);
          },
          [&](uint32_t unit) {
            return target + (unit / units * (load.piece_bytes / kUnitBytes) + unit % units);
          });
    }
    ptx::sync_warp();
    if (lane_index() == 0) ptx::barrier_arrive(full);
  }

 private:
  VD_DEVICE void copy_within_core() const {
    const uint32_t segments = chunk.segments(load, run), units = chunk.bytes(load) / kUnitBytes;
    const std::byte* from = ptx::shared_memory() + frame.held_offset + chunk.first_byte +
                            static_cast<uint32_t>(load.address) +
                            size_t{(run.first + chunk.first_segment) * load.pitch};
    VD_NO_UNROLL
    for (uint32_t segment = 0; segment < segments; ++segment) {
      const auto* source = reinterpret_cast<const ptx::Quad*>(from + size_t{segment * load.pitch});
      auto* target = reinterpret_cast<ptx::Quad*>(to + size_t{segment * load.piece_bytes});
      VD_NO_UNROLL
      for (uint32_t unit = lane_index(); unit < units; unit += ptx::kWarpSize) target[unit] = source[unit];
    }
    ptx::sync_warp();
    if (lane_index() == 0) ptx::barrier_arrive(full);
  }

  VD_DEVICE void copy_in_bulk(ptx::Eviction eviction) const {
    const uint32_t segments = chunk.segments(load, run), bytes = chunk.bytes(load);
    if (lane_index() == 0) ptx::barrier_arrive_expect(full, segments * bytes);
    ptx::sync_warp();
    VD_NO_UNROLL
    for (uint32_t segment = lane_index(); segment < segments; segment += ptx::kWarpSize)
      ptx::bulk_copy(to + size_t{segment * load.piece_bytes}, chunk.source(frame, load, run, segment), bytes,
                     full, eviction);
  }

  VD_DEVICE void copy_by_units(ptx::Eviction eviction) const {
    const uint32_t segments = chunk.segments(load, run), bytes = chunk.bytes(load);
    VD_NO_UNROLL
    for (uint32_t segment = 0; segment < segments; ++segment) {
      const std::byte* from = chunk.source(frame, load, run, segment);
      std::byte* into = to + size_t{segment * load.piece_bytes};
      for (uint32_t byte = lane_index() * kUnitBytes; byte < bytes; byte += ptx::kWarpSize * kUnitBytes)
        ptx::async_copy(into + byte, from + byte, eviction);
    }
    ptx::async_copy_hold(full);
    ptx::sync_warp();
    if (lane_index() == 0) ptx::barrier_arrive(full);
  }

  // The data is its own flag: a word has arrived once it differs from `kUnwritten`. A lane has up to
  // `Depth` reads in flight, and repeats only those that failed.
  template <int Depth, class From, class Into>
  VD_DEVICE void poll_and_copy(Waiter waiter, uint32_t units, From from, Into into) const {
    const bool polled = load.link == Link::kPolled;
    VD_NO_UNROLL
    for (int first = lane_index(); first < static_cast<int>(units); first += Depth * ptx::kWarpSize) {
      uint32_t missing =
          (1U << lesser<uint32_t>(Depth, ceil_div<uint32_t>(units - first, ptx::kWarpSize))) - 1;
      const bool arrived = wait_until(frame, waiter, WaitCause::kPolledData, [&] {
        ptx::Quad seen[Depth] = {};  // left unset, these would hold registers throughout the kernel
        VD_UNROLL
        for (int i = 0; i < Depth; ++i)
          if ((missing >> i & 1) != 0) seen[i] = ptx::load_relaxed(from(first + i * ptx::kWarpSize));
        VD_UNROLL
        for (int i = 0; i < Depth; ++i) {
          if ((missing >> i & 1) == 0) continue;
          const auto [x, y, z, w] = seen[i];
          if (polled && greater(greater(x, y), greater(z, w)) == kUnwritten) continue;
          *into(first + i * ptx::kWarpSize) = seen[i];
          missing &= ~(1U << i);
        }
        return missing == 0;
      });
      if (!arrived) return;
    }
  }
};

}  // namespace vdcores::gpu
