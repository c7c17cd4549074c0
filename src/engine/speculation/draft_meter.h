#pragma once

#include <array>
#include <vector>

#include "engine/runner.h"

namespace vdcores {

/// What a step of sequences that all decode is expected to cost; see `StepCosts`.
struct CostEstimate {
  int sequences = 0;  ///< 0 for any other step.
  bool has_drafts = false;
  float plain = 0;
  float of_speculation = 0;  ///< Beyond that.
};

/// Tells by the clock what speculation has cost, since estimates may be far off on a card that they were not
/// fitted to. A step with drafts is compared with the model's time in recent ones without.
class DraftMeter {
 public:
  /// In plain steps. The estimate stands in for times that are missing.
  float cost_of(const CostEstimate& estimate, StepTime time);
  /// Whether so many sequences have had drafts for too long to know what a plain step takes.
  [[nodiscard]] bool needs_plain_step(int sequences) const;

 private:
  static constexpr int kMostRounds = 256;

  /// Of one size of batch.
  struct PlainSteps {
    std::vector<float> paces;  // seconds for each unit of the estimate, of the last few
    int rounds_left = 1;

    void add(float pace);
    [[nodiscard]] float pace() const;
  };

  std::array<PlainSteps, kMaxNumSeqs + 1> plain_steps_;
  float last_round_ = 0, last_upkeep_ = 0;  // the costs of the last steps with and without drafts
};

}  // namespace vdcores
