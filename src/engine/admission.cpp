// The scheduler's choice of which sequences run: who starts, and who gives way when pages run out.

#include <algorithm>
#include <optional>
#include <utility>

#include "engine/scheduler.h"

namespace vdcores {
namespace {

/// Whether the next page that `leader` shares lies within its first `tokens`.
bool will_publish(const Sequence& leader, int tokens) {
  return leader.slot != kNone && !leader.ended &&
         (leader.holdings.published_pages + 1) * kPageTokens <= tokens;
}

}  // namespace

// Every running sequence gets the pages for one more row.
bool Scheduler::reserve_next_pages() {
  while (true) {
    demands_.clear();
    for (Sequence* sequence : running_)
      if (sequence->needs_step() && !StatePool::covers(sequence->holdings, sequence->next_end()))
        demands_.push_back({&sequence->holdings, sequence->next_end()});
    if (state_.grant(demands_)) return true;
    // Pages cannot be taken from under a step in flight, and its end may free enough of them.
    if (steps_in_flight_ > 0) return false;
    preempt();
  }
}

// The youngest, unless another matters less. That is held against a sequence only once, so that it finishes.
void Scheduler::preempt() {
  auto victim = running_.end() - 1;
  for (auto other = victim; other != running_.begin(); --other)
    if (!(*other)->was_preempted && (*other)->priority > (*victim)->priority) victim = other;
  Sequence& sequence = **victim;
  running_.erase(victim);
  vacate(sequence);
  sequence.was_preempted = true;
  waiting_.push_front(sequence);
  ++preemptions_;
}

void Scheduler::admit() {
  // Once a request finds no adapter slot, those behind it pin none, so that one comes free.
  bool adapter_slots_are_full = false;
  int waiting_for_copies = 0,
      waiting_for_prefixes = 0;  // Bounded, so that a long queue costs a step nothing.
  Turn turn;
  while (!free_slots_.empty() && waiting_for_prefixes < kMaxNumSeqs) {
    Sequence* sequence = waiting_.after(turn, adapter_slots_are_full);
    if (sequence == nullptr) return;
    turn = sequence->turn;
    if (!adapter_is_ready(*sequence, adapter_slots_are_full)) {
      adapter_slots_are_full |= ++waiting_for_copies >= kMaxNumSeqs;
      continue;
    }
    // Smaller requests behind one that lacks pages must not keep taking them.
    if (still_lacks_pages(*sequence)) return;
    if (prefix_is_being_computed(*sequence)) {
      ++waiting_for_prefixes;
    } else if (!start(*sequence)) {
      shortage_ = {sequence->id, state_.usage().available, running_.size()};
      return;
    } else if (waiting_.take(*sequence)) {
      turn = {};
    }
  }
}

bool Scheduler::adapter_is_ready(Sequence& sequence, bool& slots_are_full) {
  if (!sequence.adapter) return true;
  if (sequence.adapter_slot == kNone) {
    sequence.adapter_slot = adapters_.pin(sequence.adapter);
    slots_are_full = sequence.adapter_slot == kNone;
    if (slots_are_full) return false;
    waiting_.note_pinned(sequence);
  }
  try {
    return adapters_.is_ready(sequence.adapter_slot);
  } catch (const DeviceError& error) {
    end(sequence, FinishReason::kError, error.what()).device_fault = true;
  } catch (const Error& error) {
    fail(sequence, error.what());
  }
  return false;
}

// Saves looking its whole prompt up again in every step.
bool Scheduler::still_lacks_pages(const Sequence& sequence) const {
  return sequence.id == shortage_.id && state_.usage().available <= shortage_.available &&
         running_.size() >= shortage_.running;
}

// Requests that arrive together often share a long prompt. The first computes it, and the rest reuse it.
bool Scheduler::prefix_is_being_computed(Sequence& sequence) const {
  if (!cache_prefixes_) return false;
  const auto leader = sequences_.find(sequence.leader);
  if (leader != sequences_.end() && will_publish(leader->second, sequence.tokens_like_leader)) return true;
  for (const Sequence* other : running_) {
    const int most = std::min(other->prompt_tokens - 1, sequence.first_sampled_row());
    if (!will_publish(*other, most) || other->adapter != sequence.adapter ||
        other->cache_salt != sequence.cache_salt)
      continue;
    const auto first = sequence.tokens.begin();
    sequence.leader = other->id;
    sequence.tokens_like_leader =
        static_cast<int>(std::mismatch(first, first + most, other->tokens.begin()).first - first);
    if (will_publish(*other, sequence.tokens_like_leader)) return true;
  }
  return false;
}

bool Scheduler::start(Sequence& sequence) {
  // A spare page for each running sequence keeps the newcomer from being preempted at once.
  const std::optional<int> reused = state_.acquire(
      sequence.holdings,
      {.tokens = sequence.tokens,
       .reusable_tokens = sequence.first_sampled_row(),
       .empty_prefix = sequence.adapter ? empty_prefix_of(*sequence.adapter) : kBaseModelPrefix,
       .salt = sequence.cache_salt,
       .shares = cache_prefixes_},
      static_cast<int>(running_.size()));
  if (!reused) return false;
  if (!std::exchange(sequence.has_started, true)) sequence.cached_tokens = *reused;
  sequence.position = *reused;
  sequence.slot = free_slots_.back();
  sequence.slot_is_new = true;
  free_slots_.pop_back();
  running_.push_back(&sequence);
  return true;
}

}  // namespace vdcores
