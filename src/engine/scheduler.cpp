#include "engine/scheduler.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>
#include <utility>

#include "base/math.h"

namespace vdcores {
namespace {

bool is_decoding(const Sequence* sequence) { return sequence->needs_step() && sequence->backlog() <= 1; }

/// The rows that a prompt can run before one of them is sampled.
int unsampled_rows(const Sequence& sequence) { return sequence.first_sampled_row() - sequence.position; }

}  // namespace

Scheduler::Scheduler(const RunnerLimits& limits, bool cache_prefixes, StatePool& state, AdapterPool& adapters,
                     DraftMethod* draft_method)
    : limits_(limits),
      cache_prefixes_(cache_prefixes && state.can_share()),
      state_(state),
      adapters_(adapters),
      draft_planner_(draft_method, limits),
      free_slots_(std::min(limits.max_sequences, limits.max_rows)) {
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

void Scheduler::add(Sequence sequence) {
  const RequestId id = sequence.id;
  Sequence& added = sequences_.emplace(id, std::move(sequence)).first->second;
  if (added.max_length > added.prompt_tokens || added.has_rows_to_score()) {
    waiting_.push(added);
  } else {
    end(added, FinishReason::kLength);
  }
}

void Scheduler::cancel(RequestId id) {
  const auto found = sequences_.find(id);
  if (found != sequences_.end() && !found->second.ended) end(found->second, FinishReason::kCancelled);
}

void Scheduler::set_paused(RequestId id, bool paused) {
  const auto found = sequences_.find(id);
  if (found == sequences_.end() || found->second.ended) return;
  Sequence& sequence = found->second;
  sequence.paused = paused;
  if (paused && sequence.slot == kNone) park(sequence);
  if (!paused && parked_.erase(id) > 0) waiting_.push(sequence);
}

void Scheduler::fail(Sequence& sequence, const std::string& error) {
  end(sequence, FinishReason::kError, error);
}

void Scheduler::force_accepts(int count) {
  forced_accepts_ = count;
  draft_planner_.draft_in_full();
}

bool Scheduler::plan(Step& step, Batch& batch) {
  if (steps_in_flight_ > 0 && last_step_prepared_drafts_ && draft_planner_.waits_for_outcomes()) return false;
  step.sequences.clear();
  step.draws_later = false;
  batch.entries.clear();
  batch.samples = 0;

  retire();
  if (!reserve_next_pages()) return false;
  admit();
  decodes_.clear();
  prefills_.clear();
  for (Sequence* sequence : running_)
    if (sequence->needs_step()) (is_decoding(sequence) ? decodes_ : prefills_).push_back(sequence);
  if (draft_planner_.speculates() && !(decodes_.empty() && prefills_.empty())) plan_drafts(step, batch);
  for (Sequence* sequence : decodes_) append(*sequence, 1, step, batch);
  const int decodes = static_cast<int>(decodes_.size()), rows = decodes + plan_prefills(step, batch);
  if (batch.entries.empty()) return false;
  last_step_prepared_drafts_ = batch.prepares_drafts = step.prepares_drafts;
  last_step_was_lengthened_ = rows > round_up(decodes, limits_.tile_rows);
  ++steps_in_flight_;
  return true;
}

// Gives the decoding sequences their drafts, as far as there are pages to spare.
void Scheduler::plan_drafts(Step& step, Batch& batch) {
  for (Sequence* sequence : decodes_) sequence->drafts.clear();
  step.forced_accepts = forced_accepts_;
  step.prepares_drafts = prefills_.empty() && std::ranges::none_of(decodes_, &Sequence::has_rows_to_score) &&
                         draft_planner_.choose(decodes_, last_step_prepared_drafts_);
  for (Sequence* sequence : decodes_) {
    const int end = sequence->next_end(), wanted = static_cast<int>(sequence->drafts.size());
    const int spare = static_cast<int>(running_.size()) - 1;
    if (wanted > 0)
      sequence->drafts.resize(state_.extend(sequence->holdings, end, end + wanted, spare) - end);
  }
  step.rests_network = step.defers_draft_model = false;
  batch.estimate = prefills_.empty() ? draft_planner_.finish(decodes_, step) : CostEstimate{};
}

// Once the decoding sequences take a whole tile, prompts come so often that they would lengthen every step.
// So they get all the rows of one step, and in the next only what the tile has to spare.
int Scheduler::most_rows_beside(int decodes) const {
  const int tile = limits_.tile_rows;
  if (tile == 1 || decodes <= tile / 2)
    return std::max(limits_.max_rows_while_decoding, decodes + kPageTokens);
  return last_step_was_lengthened_ ? round_up(decodes, tile) : limits_.max_rows;
}

// Those who decode would wait for a whole tile, so a part of one is left to the next step, which pads its
// rows anyway.
int Scheduler::rows_for_prompts(int decodes) const {
  if (decodes == 0) return limits_.max_rows;
  const int most = std::min(limits_.max_rows, most_rows_beside(decodes));
  int rows = decodes;
  for (const Sequence* sequence : prefills_) rows = std::min(most, rows + sequence->backlog());
  const int tile = limits_.tile_rows, over = rows % tile;
  const bool cuts = over < tile * 3 / 4 && rows - over >= decodes + tile / 4;
  return (cuts ? rows - over : most) - decodes;
}

// Short prompts go first, so that a huge one delays nobody. The oldest keeps half the rows, and half the
// samples if it is scored, so that it moves. Returns the rows that they took.
int Scheduler::plan_prefills(Step& step, Batch& batch) {
  if (prefills_.empty()) return 0;
  const auto samples_left = [&] { return limits_.max_sequences - batch.samples; };
  const int all_rows = rows_for_prompts(static_cast<int>(batch.entries.size()));
  int rows_left = all_rows;

  const Sequence* oldest = prefills_.front();
  int kept_rows = std::min(oldest->backlog(), (rows_left + 1) / 2);
  int kept_samples = std::clamp(kept_rows - unsampled_rows(*oldest), 0, (samples_left() + 1) / 2);
  std::ranges::sort(prefills_, {},
                    [](const Sequence* s) { return std::tuple(s->priority, s->backlog(), s->id); });
  for (Sequence* sequence : prefills_) {
    if (sequence == oldest) kept_rows = kept_samples = 0;
    const int wanted = std::min({sequence->backlog(), rows_left - kept_rows,
                                 unsampled_rows(*sequence) + samples_left() - kept_samples});
    if (wanted <= 0) continue;
    const int position = sequence->position, spare = static_cast<int>(running_.size()) - 1;
    const int rows = state_.extend(sequence->holdings, position, position + wanted, spare) - position;
    append(*sequence, rows, step, batch);
    rows_left -= rows;
  }
  return all_rows - rows_left;
}

void Scheduler::append(Sequence& sequence, int rows, Step& step, Batch& batch) {
  const int end = sequence.position + rows;
  const bool draws = end >= sequence.length();
  StepSequence& part = step.sequences.emplace_back();
  if (sequence.backlog() == 0) {
    part.previous_sample = sequence.last_sample;
  } else {
    part.tokens = std::span(sequence.tokens).subspan(sequence.position, rows);
  }
  const int drafts = static_cast<int>(sequence.drafts.size());
  part.drafts = sequence.drafts;
  if (!draws) part.next_token = sequence.tokens[end];
  part.unseen = std::exchange(sequence.unseen, step.defers_draft_model ? sequence.unseen + rows : 0);
  if (drafts > 0 && draft_planner_.leaves_draft_unseen()) sequence.unseen = 1;
  part.unsettled = std::exchange(sequence.unsettled, drafts);
  part.position = sequence.position;
  part.adapter_slot = sequence.adapter_slot;
  part.sampling = &sequence.sampling;
  part.slot = sequence.slot;
  state_.assign(sequence.holdings, part);

  int scored = 0;
  if (sequence.has_rows_to_score()) {
    scored = std::max(0, std::min(end, sequence.prompt_tokens - 1) - sequence.scored_rows);
    part.scored_tokens = std::span(sequence.tokens).subspan(sequence.scored_rows + 1, scored);
    sequence.scored_rows += scored;
  }
  part.sampled_rows = scored + (draws ? 1 : 0) + drafts;
  batch.samples += part.sampled_rows;
  if (draws) {
    part.seed = sequence.seed;
    part.draw = end - sequence.prompt_tokens;
    part.masked = sequence.filter.applies_to(part.draw);
    part.slot_is_new = std::exchange(sequence.slot_is_new, false);
    part.history = sequence.tokens;
    part.prompt_tokens = sequence.prompt_tokens;
    step.draws_later |= part.masked || part.unsettled > 0 || (step.prepares_drafts && part.tokens.empty());
    sequence.last_sample = batch.samples - 1 - drafts;
  }
  batch.entries.push_back({&sequence, end, drafts, sequence.unseen, scored, draws, part.masked});
  sequence.position = end;
  ++sequence.steps_in_flight;
}

void Scheduler::complete(const Batch& batch, std::span<const Sample> samples, StepTime time) {
  --steps_in_flight_;
  outputs_.reserve(outputs_.size() + batch.entries.size());
  int all_accepted = 0;
  for (const Batch::Entry& entry : batch.entries) {
    Sequence& sequence = *entry.sequence;
    const int accepted = take_samples(batch, entry, samples);
    samples = samples.subspan(entry.scored_rows + (entry.draws ? 1 : 0) + entry.drafts);
    all_accepted += accepted;
    sequence.position += accepted;
    if (--sequence.steps_in_flight == 0) sequence.unsettled = 0, sequence.last_sample += accepted;

    // A sequence that ended may have run a token that the host never took. Pages wait for a draft model's KV.
    const int known = std::min(entry.end + accepted - entry.unseen, sequence.length());
    if (cache_prefixes_)
      state_.publish(sequence.holdings, sequence.cache_salt, std::span(sequence.tokens).first(known));
    state_.trim(sequence.holdings, known);
  }
  draft_planner_.charge(batch.estimate, time, all_accepted);
}

// Returns how many drafts were accepted.
int Scheduler::take_samples(const Batch& batch, const Batch::Entry& entry, std::span<const Sample> samples) {
  Sequence& sequence = *entry.sequence;
  for (const Sample& sample : samples.first(entry.scored_rows)) record_score(sequence, sample);
  if (!entry.draws) return 0;
  const int accepted = entry.drafts > 0 ? samples.front().accepted : 0;
  if (draft_planner_.speculates())
    draft_planner_.record(sequence, entry.drafts, batch.prepares_drafts, samples.front());
  for (const Sample& sample : samples.subspan(entry.scored_rows, 1 + accepted)) emit(sequence, sample);
  return accepted;
}

void Scheduler::settle(Step& step, Batch& batch) {
  for (size_t index = 0; index < step.sequences.size(); ++index) {
    StepSequence& part = step.sequences[index];
    if (std::exchange(part.previous_sample, kNone) == kNone) continue;
    Sequence& sequence = *batch.entries[index].sequence;
    const int accepted = sequence.position - std::exchange(batch.entries[index].end, sequence.position);
    part.unsettled = 0, part.position += accepted, part.draw += accepted;
    for (Token& draft : sequence.drafts) draft = moved_on(draft, accepted);
    // One that has ended lacks its last tokens, and what it draws is dropped.
    part.history = sequence.tokens;
    part.tokens = part.history.last(1);
    if (sequence.ended) part.unseen = 0;
  }
}

void Scheduler::abandon_steps(const std::string& error) {
  steps_in_flight_ = 0;
  for (Sequence* sequence : running_) {
    sequence->steps_in_flight = sequence->unsettled = 0;
    if (!sequence->ended) end(*sequence, FinishReason::kError, error).device_fault = true;
  }
  state_.forget_prefixes();  // A run that went wrong may have written anywhere.
}

bool Scheduler::fails_on(Sequence& sequence, const Sample& sample) {
  if (std::isfinite(sample.logprob)) return false;
  fail(sequence, fmt::format("the logits are not finite; the weights of the {} are damaged or too large",
                             sequence.adapter ? "adapter or the model" : "model"));
  return true;
}

void Scheduler::record_score(Sequence& sequence, const Sample& sample) {
  if (sequence.ended || fails_on(sequence, sample)) return;
  const auto top = std::span(sample.top).first(sequence.sampling.prompt_logprobs.value_or(0));
  sequence.prompt_logprobs.push_back({sample.logprob, sample.rank, {top.begin(), top.end()}});
  if (std::ssize(sequence.prompt_logprobs) + 1 == sequence.max_length)  // No reply follows.
    end(sequence, FinishReason::kLength).prompt_logprobs = std::move(sequence.prompt_logprobs);
}

void Scheduler::emit(Sequence& sequence, const Sample& sample) {
  if (sequence.ended || fails_on(sequence, sample)) return;
  sequence.tokens.push_back(sample.token);
  Output& output = new_output(sequence);
  output.token = sample.token;
  output.logprob = sample.logprob;
  output.top_logprobs.assign(sample.top.begin(), sample.top.begin() + sequence.sampling.top_logprobs);
  output.prompt_logprobs.swap(sequence.prompt_logprobs);
  const bool stops = std::ranges::binary_search(sequence.sampling.stop_token_ids, sample.token);
  if (!stops && sequence.length() < sequence.max_length) return;
  output.finish_reason = stops ? FinishReason::kStop : FinishReason::kLength;
  sequence.ended = true;
  ended_.push_back(&sequence);
}

Output& Scheduler::new_output(const Sequence& sequence) {
  Output& output = outputs_.emplace_back();
  output.request_id = sequence.id;
  output.cached_tokens = sequence.cached_tokens;
  output.drafted_tokens = sequence.draft_record.drafted();
  output.accepted_tokens = sequence.draft_record.accepted();
  return output;
}

Output& Scheduler::end(Sequence& sequence, FinishReason reason, const std::string& error) {
  Output& output = new_output(sequence);
  output.finish_reason = reason;
  output.error = error;
  waiting_.remove(sequence);
  parked_.erase(sequence.id);
  sequence.ended = true;
  ended_.push_back(&sequence);
  return output;
}

void Scheduler::park(Sequence& sequence) {
  if (sequence.slot != kNone) vacate(sequence);
  if (sequence.adapter_slot != kNone) adapters_.unpin(std::exchange(sequence.adapter_slot, kNone));
  waiting_.remove(sequence);
  parked_.insert(sequence.id);
}

void Scheduler::vacate(Sequence& sequence) {
  state_.release(sequence.holdings);
  sequence.drafts.clear();
  sequence.unseen = 0;
  free_slots_.push_back(std::exchange(sequence.slot, kNone));
}

void Scheduler::retire() {
  std::erase_if(running_, [&](Sequence* sequence) {
    const bool leaves = sequence->paused && !sequence->ended && sequence->steps_in_flight == 0;
    if (leaves) park(*sequence);
    return leaves;
  });
  if (ended_.empty()) return;
  const auto is_done = [](const Sequence* s) { return s->ended && s->steps_in_flight == 0; };
  std::erase_if(running_, is_done);
  std::erase_if(ended_, [&](Sequence* sequence) {
    if (!is_done(sequence)) return false;
    if (sequence->slot != kNone) vacate(*sequence);
    if (sequence->adapter_slot != kNone) adapters_.unpin(sequence->adapter_slot);
    sequences_.erase(sequences_.find(sequence->id));
    return true;
  });
}

std::vector<Output> Scheduler::take_outputs() {
  retire();
  return std::exchange(outputs_, {});
}

int Scheduler::running() const {
  return static_cast<int>(std::ranges::count(running_, false, &Sequence::ended));
}

}  // namespace vdcores
