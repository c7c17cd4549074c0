#pragma once

#include <span>
#include <vector>

#include "engine/sequence.h"
#include "engine/speculation/draft_budget.h"
#include "engine/speculation/method.h"

namespace vdcores {

/// Chooses how many drafts each sequence of a step gets: so many that the step gives the most tokens for its
/// cost, which may be none.
class DraftPlanner {
 public:
  /// `method` is null for an engine that does not speculate.
  DraftPlanner(DraftMethod* method, const RunnerLimits& limits) : method_(method), limits_(limits) {}

  [[nodiscard]] bool speculates() const { return method_ != nullptr; }
  [[nodiscard]] bool needs_preparing() const { return method_->traits().needs_preparing; }
  /// From now on a draft is as long as it may be, whatever it costs.
  void draft_in_full() { drafts_in_full_ = true; }

  /// Sets `drafts` for a batch in which every sequence decodes. Returns whether any has some.
  bool choose(std::span<Sequence* const> batch);
  /// Whether such a batch's step, without drafts, may leave out the draft network.
  [[nodiscard]] bool can_defer(std::span<Sequence* const> batch) const;
  /// For a step of such a batch, once its drafts stand: charges what it will cost, or lets the network rest.
  void settle(std::span<Sequence* const> batch, Step& step);
  void count_accepted(Sequence& sequence, int drafted, int accepted);

 private:
  struct Candidate {
    float gain;  // the chance that it is accepted
    int index;   // among its sequence's drafts
    Sequence* sequence;
  };

  void add_candidates(Sequence& sequence);
  [[nodiscard]] int worthwhile_candidates(std::span<Sequence* const> batch) const;
  [[nodiscard]] float cost_of_plain_step(std::span<Sequence* const> batch) const;
  [[nodiscard]] float cost_of_network(std::span<Sequence* const> batch, const Step& step) const;

  DraftMethod* method_;
  const RunnerLimits& limits_;
  bool drafts_in_full_ = false;
  DraftBudget budget_;
  float saving_of_token_ = 0;          // In the last step that was settled.
  std::vector<Candidate> candidates_;  // The likeliest first.
};

}  // namespace vdcores
