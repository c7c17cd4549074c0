#pragma once

#include <span>
#include <vector>

#include "engine/sequence.h"
#include "engine/speculation/draft_budget.h"
#include "engine/speculation/draft_meter.h"
#include "engine/speculation/method.h"

namespace vdcores {

/// Chooses how many drafts each sequence of a step gets: so many that the step gives the most tokens for its
/// cost, which may be none.
class DraftPlanner {
 public:
  /// `method` is null for an engine that does not speculate.
  DraftPlanner(DraftMethod* method, const RunnerLimits& limits)
      : method_(method), limits_(limits), budget_(network_of(method) != nullptr) {}

  [[nodiscard]] bool speculates() const { return method_ != nullptr; }
  /// Whether a network has yet to run a sequence's last draft when its round ends.
  [[nodiscard]] bool leaves_draft_unseen() const { return method_->traits().can_defer; }
  /// Whether it is worth waiting for the step in flight, to choose drafts by its outcome.
  [[nodiscard]] bool waits_for_outcomes() const { return !limits_.runs_beside_host && !drafts_in_full_; }
  /// From now on a draft is as long as it may be, whatever it costs.
  void draft_in_full() { drafts_in_full_ = true; }

  /// Sets `drafts`, which are empty, for a batch in which every sequence decodes. Returns whether its step
  /// `prepares_drafts`. `is_prepared` if the one before did.
  bool choose(std::span<Sequence* const> batch, bool is_prepared);
  /// For a step of such a batch, once its drafts stand: decides whether a network leaves it out.
  CostEstimate finish(std::span<Sequence* const> batch, Step& step) const;

  /// For each sequence that has drawn in a step, with its first sample.
  void record(Sequence& sequence, int drafted, bool prepared_drafts, const Sample& sample) const;
  /// For each step that has ended.
  void charge(const CostEstimate& estimate, StepTime time, int accepted);

 private:
  struct Candidate {
    float gain;  // the chance that it is accepted
    int index;   // among its sequence's drafts
    Sequence* sequence;
  };

  void add_candidates(Sequence& sequence);
  [[nodiscard]] int worthwhile_candidates(std::span<Sequence* const> batch) const;
  bool looks_for_matches(std::span<Sequence* const> batch);
  [[nodiscard]] bool can_defer(std::span<Sequence* const> batch) const;
  [[nodiscard]] float cost_of_plain_step(std::span<Sequence* const> batch) const;
  [[nodiscard]] float cost_of_speculation(std::span<Sequence* const> batch, const Step& step) const;

  DraftMethod* method_;
  const RunnerLimits& limits_;
  bool drafts_in_full_ = false;
  DraftBudget budget_;
  DraftMeter meter_;
  int steps_without_lookup_ = 0;
  std::vector<Candidate> candidates_;  // The likeliest first.
};

}  // namespace vdcores
