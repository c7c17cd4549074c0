#include "engine/request_queue.h"

namespace vdcores {

void RequestQueue::push(Sequence& sequence) {
  insert(sequence, sequence.priority);
  by_age_[sequence.id] = &sequence;
}

void RequestQueue::push_front(Sequence& sequence) { insert(sequence, Turn::kFront); }

void RequestQueue::insert(Sequence& sequence, int64_t rank) {
  sequence.turn = {rank, sequence.id};
  all_[sequence.turn] = &sequence;
  if (!sequence.adapter || sequence.adapter_slot != kNone) unblocked_[sequence.turn] = &sequence;
}

void RequestQueue::remove(const Sequence& sequence) {
  if (!by_age_.empty() && by_age_.begin()->first == sequence.id) overtakes_ = 0;
  all_.erase(sequence.turn);
  unblocked_.erase(sequence.turn);
  by_age_.erase(sequence.id);
}

bool RequestQueue::take(const Sequence& sequence) {
  remove(sequence);
  if (by_age_.empty()) return false;
  Sequence& oldest = *by_age_.begin()->second;
  const bool overtakes = sequence.id > oldest.id && sequence.priority < oldest.priority;
  if (!overtakes || ++overtakes_ < kMostOvertakes) return false;
  remove(oldest);
  push_front(oldest);
  return true;
}

Sequence* RequestQueue::after(Turn turn, bool skips_blocked) const {
  const auto& order = skips_blocked ? unblocked_ : all_;
  const auto next = order.upper_bound(turn);
  return next == order.end() ? nullptr : next->second;
}

}  // namespace vdcores
