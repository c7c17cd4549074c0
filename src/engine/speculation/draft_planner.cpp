#include "engine/speculation/draft_planner.h"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace vdcores {

float DraftMethod::guess(const Sequence& sequence, int most, std::vector<Token>& drafts) {
  constexpr float kUsualAcceptance = 0.6F;
  for (int index = 0; index < most; ++index) drafts.push_back(draft_of_slot(sequence.slot, index));
  return kUsualAcceptance;
}

bool DraftPlanner::choose(std::span<Sequence* const> batch) {
  const int most_rows = limits_.max_verified_rows, rows = static_cast<int>(batch.size());
  const bool has_room = 2 * rows <= most_rows;
  if (drafts_in_full_) budget_.add_saving(INFINITY);
  budget_.decide(has_room);
  if (!has_room || !budget_.allows_drafts()) return false;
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

void DraftPlanner::settle(std::span<Sequence* const> batch, Step& step) {
  if (batch.empty() || limits_.costs.of_feeding == 0) return;
  step.rests_network = budget_.rests();
  if (step.rests_network) step.defers_draft_model = false;
  const bool is_left_out = step.rests_network || step.defers_draft_model;
  budget_.add_step(is_left_out ? 0 : cost_of_network(batch, step) / cost_of_plain_step(batch));
  saving_of_token_ = 1 / static_cast<float>(batch.size());
}

void DraftPlanner::count_accepted(Sequence& sequence, int drafted, int accepted) {
  sequence.draft_record.add(drafted, accepted);
  budget_.add_saving(saving_of_token_ * static_cast<float>(accepted));
}

float DraftPlanner::cost_of_plain_step(std::span<Sequence* const> batch) const {
  const StepCosts& costs = limits_.costs;
  float cost = costs.of_rows[std::min(batch.size(), costs.of_rows.size() - 1)];
  for (const Sequence* sequence : batch) cost += costs.of_position * static_cast<float>(sequence->position);
  return cost;
}

float DraftPlanner::cost_of_network(std::span<Sequence* const> batch, const Step& step) const {
  const StepCosts& costs = limits_.costs;
  size_t drafts = 0, longest = 0;
  float of_feeding = costs.of_feeding, of_rereading = 0;
  bool catches_up = false;
  for (const Sequence* sequence : batch) {
    const size_t own = sequence->drafts.size();
    drafts += own, longest = std::max(longest, own);
    of_feeding += costs.of_fed_row * static_cast<float>(sequence->unseen + 1);
    of_rereading += costs.of_position_again * static_cast<float>(own * sequence->position);
    catches_up |= sequence->unseen > 1;
  }
  if (drafts == 0) return step.prepares_drafts && needs_preparing() ? costs.of_drafts[1] : of_feeding;
  return costs.of_drafts[longest] + costs.of_rows[batch.size() + drafts] - costs.of_rows[batch.size()] +
         of_rereading + (catches_up ? of_feeding : 0);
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
  auto tokens = static_cast<float>(batch.size());
  const float plain = cost_of_plain_step(batch);
  float attention = plain - costs.of_rows[batch.size()],
        best_rate = tokens / (plain + costs.of_drafts.front());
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
