#pragma once

#include <algorithm>

#include "graph/sequence_state.h"

namespace vdcores {

/// What a draft network has saved and cost, in plain steps. Even without drafts it costs time, to keep its
/// KV. So it rests once it is in debt, until a small allowance has paid for another trial.
class DraftBudget {
 public:
  [[nodiscard]] bool rests() const { return rests_; }
  /// After a rest, every sequence must first have begun a new page; see `DraftPages`.
  [[nodiscard]] bool allows_drafts() const { return !rests_ && steps_awake_ > kPageTokens; }

  /// Before a step is planned, once the drafts of the last have been counted.
  void decide(bool has_room_for_drafts) {
    rests_ =
        rests_ ? credit_ < kTrial || !has_room_for_drafts : credit_ < 0 && steps_awake_ == kShortestTrial;
    if (rests_) steps_awake_ = 0;
  }

  void add_step(float cost) {
    add_saving(kAllowance - cost);
    if (!rests_) steps_awake_ = std::min(steps_awake_ + 1, kShortestTrial);
  }
  void add_saving(float steps) { credit_ = std::min(credit_ + steps, kMostCredit); }

 private:
  static constexpr float kAllowance = 0.01F, kTrial = 2, kMostCredit = 32;
  static constexpr int kShortestTrial = kPageTokens + 8;

  float credit_ = kTrial;
  bool rests_ = false;
  int steps_awake_ = kPageTokens + 1;
};

}  // namespace vdcores
