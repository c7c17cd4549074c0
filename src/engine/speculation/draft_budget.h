#pragma once

#include <algorithm>

#include "graph/sequence_state.h"

namespace vdcores {

/// What speculation has saved and cost, in plain steps. Even without drafts it costs time, to keep a
/// network's KV or to look for matches. So it rests once it is in debt, until a small allowance has paid for
/// another trial.
class DraftBudget {
 public:
  /// After a rest, a network drafts only once every sequence has begun a new page; see `DraftPages`. So its
  /// trials are long and rare.
  explicit DraftBudget(bool has_network)
      : trial_(has_network ? 2 : 0.125F),
        waking_steps_(has_network ? kPageTokens : 0),
        steps_awake_(waking_steps_ + 1) {}

  [[nodiscard]] bool rests() const { return rests_; }
  [[nodiscard]] bool allows_drafts() const { return !rests_ && steps_awake_ > waking_steps_; }

  /// Before a step is planned.
  void decide(bool has_room_for_drafts) {
    if (!allows_drafts()) least_in_trial_ = std::min(credit_ - trial_, 0.F);
    const float least = steps_awake_ > trial_steps() ? 0 : least_in_trial_;
    rests_ = rests_ ? credit_ < trial_ || !has_room_for_drafts : credit_ < least;
    steps_awake_ = rests_ ? 0 : std::min(steps_awake_, trial_steps()) + 1;
  }

  /// Once a step has ended.
  void add_step(float cost, float saving) {
    credit_ = std::clamp(credit_ + kAllowance + saving - cost, -kMostDebt, kMostCredit);
  }
  /// So that new requests do not spend what earlier ones have saved.
  void forget_savings() {
    if (!rests_) credit_ = std::min(credit_, kFirstCredit);
  }

 private:
  static constexpr float kAllowance = 0.01F, kFirstCredit = 1, kMostCredit = 32;
  // Or a moment in which another process had the card could stop it for good.
  static constexpr float kMostDebt = 16;

  [[nodiscard]] int trial_steps() const { return waking_steps_ * 3 / 2; }

  float trial_;  // the credit that ends a rest
  int waking_steps_;
  float credit_ = kFirstCredit;
  float least_in_trial_ =
      kFirstCredit - trial_;  // its first rounds may lose that credit, whatever waking cost
  bool rests_ = false;
  int steps_awake_;
};

}  // namespace vdcores
