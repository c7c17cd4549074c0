#include "engine/speculation/draft_planner.h"

#include <algorithm>
#include <tuple>

namespace vdcores {

float DraftMethod::guess(const Sequence& sequence, int most, std::vector<Token>& drafts) {
  constexpr float kUsualAcceptance = 0.6F;
  for (int index = 0; index < most; ++index) drafts.push_back(draft_of_slot(sequence.slot, index));
  return kUsualAcceptance;
}

bool DraftPlanner::choose(std::span<Sequence* const> batch) {
  const int most_rows = limits_.max_verified_rows, rows = static_cast<int>(batch.size());
  if (2 * rows > most_rows) return false;
  candidates_.clear();
  for (Sequence* sequence : batch) add_candidates(*sequence);
  std::ranges::sort(candidates_, {},
                    [](const Candidate& c) { return std::tuple(-c.gain, c.sequence->id, c.index); });
  candidates_.resize(std::min<size_t>(candidates_.size(), most_rows - rows));

  const int taken = drafts_in_full_ ? static_cast<int>(candidates_.size()) : worthwhile_candidates(batch);
  const auto chosen = std::span(candidates_).first(taken);
  for (Sequence* sequence : batch)
    sequence->drafts.resize(std::ranges::count(chosen, sequence, &Candidate::sequence));
  return taken > 0;
}

// Unseen tokens hold up their pages, which a window's pool has no room for, and others may wait for a
// prompt's.
bool DraftPlanner::can_defer(std::span<Sequence* const> batch) const {
  if (!method_->traits().can_defer || !limits_.windows.empty()) return false;
  int rows = 0;
  for (const Sequence* sequence : batch) {
    if (sequence->slot_is_new || sequence->unseen + 1 >= kPageTokens) return false;
    rows += sequence->unseen + 2;
  }
  return rows <= std::min(kMaxNumSeqs, limits_.max_rows);
}

void DraftPlanner::add_candidates(Sequence& sequence) {
  // The last token of all is never run, and a new slot's penalties are still to be built.
  const int most = std::min(method_->traits().most_drafts, sequence.max_length - 2 - sequence.position);
  sequence.drafts.clear();
  if (most <= 0 || sequence.slot_is_new || !sequence.filter.can_look_ahead()) return;
  const float chance = sequence.draft_record.chance(method_->guess(sequence, most, sequence.drafts));
  if (drafts_in_full_) sequence.drafts.resize(most);
  float gain = 1;
  for (int index = 0; index < std::ssize(sequence.drafts); ++index)
    candidates_.push_back({gain *= chance, index, &sequence});
}

int DraftPlanner::worthwhile_candidates(std::span<Sequence* const> batch) const {
  const StepCosts& costs = limits_.costs;
  float tokens = 0, attention = 0;
  for (const Sequence* sequence : batch) {
    tokens += 1;
    attention += costs.of_position * static_cast<float>(sequence->position);
  }
  float best_rate = tokens / (costs.of_rows[batch.size()] + attention + costs.of_drafts.front());
  int best = 0, longest = 0;
  for (int taken = 0; const auto& [gain, index, sequence] : candidates_) {
    tokens += gain;
    attention += costs.of_position_again * static_cast<float>(sequence->position);
    longest = std::max(longest, index + 1);
    const float cost = costs.of_rows[batch.size() + ++taken] + attention + costs.of_drafts[longest];
    if (tokens / cost > best_rate) best_rate = tokens / cost, best = taken;
  }
  return best;
}

}  // namespace vdcores
