#include "engine/speculation/draft_planner.h"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace vdcores {

bool DraftPlanner::choose(std::span<Sequence* const> batch, bool is_prepared) {
  const int most_rows = limits_.max_verified_rows, rows = static_cast<int>(batch.size());
  const bool has_room = 2 * rows <= most_rows;
  if (std::ranges::all_of(batch, [](const Sequence* s) { return s->position == s->prompt_tokens; }))
    budget_.forget_savings();
  if (drafts_in_full_) budget_.add_step(0, INFINITY);
  budget_.decide(has_room);
  if (!has_room || !budget_.allows_drafts()) return false;
  candidates_.clear();
  for (Sequence* sequence : batch) add_candidates(*sequence);
  std::ranges::sort(candidates_, {},
                    [](const Candidate& c) { return std::tuple(-c.gain, c.sequence->id, c.index); });
  candidates_.resize(std::min<size_t>(candidates_.size(), most_rows - rows));

  const int taken = drafts_in_full_ ? static_cast<int>(candidates_.size()) : worthwhile_candidates(batch);
  if ((is_prepared || !method_->traits().needs_preparing) &&
      (drafts_in_full_ || !meter_.needs_plain_step(rows)))
    for (const auto& [gain, index, sequence] : std::span(candidates_).first(taken))
      sequence->drafts.push_back(method_->place_of(*sequence, index));
  return taken > 0 || looks_for_matches(batch);
}

// A lookup is a launch, which a small model feels. So once it has long found nothing, it follows only some
// steps.
bool DraftPlanner::looks_for_matches(std::span<Sequence* const> batch) {
  constexpr int kPatience = 16;
  constexpr float kShareInVain = 0.003F;
  if (!method_->traits().lookup || candidates_.empty()) return false;
  const auto is_hopeful = [](const Candidate& c) {
    return c.sequence->draft_record.lookups_in_vain() < kPatience;
  };
  const float affordable =
      kShareInVain * cost_of_plain_step(batch) * static_cast<float>(++steps_without_lookup_);
  if (std::ranges::none_of(candidates_, is_hopeful) && affordable < limits_.costs.of_preparing) return false;
  steps_without_lookup_ = 0;
  return true;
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

CostEstimate DraftPlanner::finish(std::span<Sequence* const> batch, Step& step) const {
  const bool has_drafts = std::ranges::any_of(batch, [](const Sequence* s) { return !s->drafts.empty(); });
  step.rests_network = budget_.rests();
  step.defers_draft_model = !has_drafts && !step.rests_network && can_defer(batch);
  const bool is_left_out = step.rests_network || step.defers_draft_model;
  return {static_cast<int>(batch.size()), has_drafts, cost_of_plain_step(batch),
          is_left_out ? 0 : cost_of_speculation(batch, step)};
}

void DraftPlanner::record(Sequence& sequence, int drafted, bool prepared_drafts, const Sample& sample) const {
  DraftRecord& record = sequence.draft_record;
  record.add(drafted, drafted > 0 ? sample.accepted : 0, method_->chance(record.matched()));
  if (prepared_drafts && method_->traits().lookup) record.add_match(sample.matched);
}

void DraftPlanner::charge(const CostEstimate& estimate, StepTime time, int accepted) {
  if (estimate.sequences > 0)
    budget_.add_step(meter_.cost_of(estimate, time),
                     static_cast<float>(accepted) / static_cast<float>(estimate.sequences));
}

float DraftPlanner::cost_of_plain_step(std::span<Sequence* const> batch) const {
  const StepCosts& costs = limits_.costs;
  float cost = costs.of_rows[std::min(batch.size(), costs.of_rows.size() - 1)];
  for (const Sequence* sequence : batch) cost += costs.of_position * static_cast<float>(sequence->position);
  return cost;
}

float DraftPlanner::cost_of_speculation(std::span<Sequence* const> batch, const Step& step) const {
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
  if (drafts == 0)
    return step.prepares_drafts && method_->traits().needs_preparing ? costs.of_preparing : of_feeding;
  return costs.of_drafts[longest] + costs.of_rows[batch.size() + drafts] - costs.of_rows[batch.size()] +
         of_rereading + (catches_up ? of_feeding : 0);
}

void DraftPlanner::add_candidates(Sequence& sequence) {
  // The last token of all is never run, and a new slot's penalties are still to be built.
  const int most = std::min(method_->traits().most_drafts, sequence.max_length - 1 - sequence.next_end());
  if (sequence.slot_is_new || !sequence.filter.can_look_ahead()) return;
  const DraftRecord& record = sequence.draft_record;
  // The match that the host knows of must first outlast the tokens of the step in flight.
  const int in_flight = method_->traits().lookup ? sequence.steps_in_flight + sequence.unsettled : 0;
  float gain = 1;
  for (int index = -in_flight; index < most; ++index) {
    gain *= record.chance(method_->chance(record.matched() + in_flight + index));
    if (index >= 0) candidates_.push_back({gain, index, &sequence});
  }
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
