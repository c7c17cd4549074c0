#pragma once

#include <map>

#include "engine/sequence.h"

namespace vdcores {

/// The sequences that wait to run, by priority and then by age. Once the oldest has been overtaken
/// `kMostOvertakes` times it goes first, so no priority starves another. Every operation is logarithmic.
class RequestQueue {
 public:
  static constexpr int kMostOvertakes = 32;

  void push(Sequence& sequence);
  /// Ahead of every priority.
  void push_front(Sequence& sequence);
  /// Does nothing if the sequence is not queued.
  void remove(const Sequence& sequence);
  /// Removes a sequence that starts to run. Returns whether that has moved another one to the front.
  bool take(const Sequence& sequence);
  /// The sequence now holds an adapter slot.
  void note_pinned(Sequence& sequence) { unblocked_[sequence.turn] = &sequence; }

  /// The sequence after `turn`, or null. With `skips_blocked`, one that needs no further adapter slot.
  [[nodiscard]] Sequence* after(Turn turn, bool skips_blocked) const;
  [[nodiscard]] int size() const { return static_cast<int>(all_.size()); }

 private:
  void insert(Sequence& sequence, int64_t rank);

  std::map<Turn, Sequence*> all_;
  std::map<Turn, Sequence*> unblocked_;
  std::map<RequestId, Sequence*> by_age_;  // Less those at the front.
  int overtakes_ = 0;                      // Of the first of `by_age_`.
};

}  // namespace vdcores
