#include "engine/speculation/draft_meter.h"

#include <algorithm>

namespace vdcores {

void DraftMeter::PlainSteps::add(float pace) {
  constexpr size_t kKept = 3;
  if (paces.size() == kKept) paces.erase(paces.begin());
  paces.push_back(pace);
  rounds_left = kMostRounds;
}

float DraftMeter::PlainSteps::pace() const {
  std::vector<float> sorted = paces;
  std::ranges::sort(sorted);
  return sorted[(sorted.size() - 1) / 2];
}

float DraftMeter::cost_of(const CostEstimate& estimate, StepTime time) {
  const float expected = estimate.of_speculation / estimate.plain;
  if (time.of_model <= 0) return expected;
  PlainSteps& plain = plain_steps_.at(estimate.sequences);
  if (estimate.has_drafts) {
    plain.rounds_left = std::max(0, plain.rounds_left - 1);
  } else {
    plain.add(time.of_model / estimate.plain);
  }
  if (expected == 0 || plain.paces.empty()) return expected;

  // The host may have been held up once. A cost that lasts is believed within a few steps.
  constexpr float kMostGrowth = 3;
  const float measured =
      time.whole / (estimate.has_drafts ? plain.pace() * estimate.plain : time.of_model) - 1;
  float& last = estimate.has_drafts ? last_round_ : last_upkeep_;
  return last = std::clamp(measured, 0.F, kMostGrowth * std::max(expected, last));
}

bool DraftMeter::needs_plain_step(int sequences) const { return plain_steps_.at(sequences).rounds_left == 0; }

}  // namespace vdcores
