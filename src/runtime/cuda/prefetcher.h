// Keeps memory busy while the bulk flow cannot go on, by sending the flow's next chunks to L2.
#pragma once

#include "runtime/cuda/copies.h"

namespace vdcores::gpu {

/// It goes on from one load to the next, and passes over those whose chunks are not known in advance. Nothing
/// tells when a prefetch has landed, so the clock sets its pace: a faster one would only delay the polls.
class Prefetcher {
 public:
  VD_DEVICE Prefetcher(const Frame& frame, code::Extent loads) : frame_(frame), loads_(loads) {}

  VD_DEVICE void enter(const code::Load& load) { is_in_known_load_ = is_known(load); }
  /// The flow has issued a chunk.
  VD_DEVICE void follow() { lead_ -= is_in_known_load_ && lead_ > 0 ? 1 : 0; }

  VD_DEVICE bool leads() const { return lead_ > 0; }
  VD_DEVICE bool may_lead_further() const { return lead_ < frame_.prefetched; }

  /// Sends a chunk if one is due, or looks at one more load. The flow stands before `next` of load `index`.
  VD_DEVICE void step(uint32_t index, const ChunkWalk& next) {
    const uint32_t now = ptx::cycle_count();
    if (now - began_ < cycles_) return;
    if (lead_ == 0 && (is_in_known_load_ || unseen_ <= index)) {
      ahead_ = is_in_known_load_ ? next : ChunkWalk{};
      unseen_ = index + 1;
      began_ = now, cycles_ = 0;
    }
    if (ahead_.has_ended()) {
      if (unseen_ >= lesser(index + kFarthest, loads_.count)) return;
      const code::Load load = read_by_words(frame_.loads[loads_.first + unseen_++]);
      if (!is_known(load)) return;
      ahead_ = ChunkWalk(frame_, load, only_run(load));
    }
    VD_NO_UNROLL
    for (uint32_t segment = 0; segment < ahead_.segments(); ++segment)
      ptx::bulk_prefetch(ahead_.plain_source(segment), ahead_.bytes());
    began_ = now - lesser(now - began_ - cycles_, kMostMadeUp);
    cycles_ = ahead_.segments() * ahead_.bytes() * frame_.cycles_per_kib / 1024;
    ahead_.advance();
    ++lead_;
  }

 private:
  static constexpr uint32_t kFarthest = 20;      // loads
  static constexpr uint32_t kMostMadeUp = 1000;  // cycles, for which the flow was busy with other things

  VD_DEVICE static bool is_known(const code::Load& load) {
    return (load.flags & (code::Load::kListed | code::Load::kIndexed)) == 0 && !is_held(load) &&
           load.link == Link::kNone;
  }

  const Frame& frame_;
  const code::Extent loads_;
  ChunkWalk ahead_;                  // the next to send
  uint32_t unseen_ = 0;              // the load after that chunk's
  uint32_t lead_ = 0;                // chunks that have been sent, and that the flow has not issued
  uint32_t began_ = 0, cycles_ = 0;  // the time that memory needs for the last
  bool is_in_known_load_ = false;
};

}  // namespace vdcores::gpu
