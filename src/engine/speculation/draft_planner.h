#pragma once

#include <span>
#include <vector>

#include "engine/sequence.h"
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

 private:
  struct Candidate {
    float gain;  // the chance that it is accepted
    int index;   // among its sequence's drafts
    Sequence* sequence;
  };

  void add_candidates(Sequence& sequence);
  [[nodiscard]] int worthwhile_candidates(std::span<Sequence* const> batch) const;

  DraftMethod* method_;
  const RunnerLimits& limits_;
  bool drafts_in_full_ = false;
  std::vector<Candidate> candidates_;  // The likeliest first.
};

}  // namespace vdcores
