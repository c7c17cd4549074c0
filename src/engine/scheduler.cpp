#include "engine/scheduler.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace vdcores {
namespace {

// How many requests that wait for a prefix one step looks past, since each compares whole prompts.
constexpr int kMaxWaitingForPrefixes = 64;

bool is_decoding(const Sequence* sequence) { return sequence->needs_step() && sequence->backlog() <= 1; }

bool needs_page(const Sequence* sequence) {
  return is_decoding(sequence) && pages_for(sequence->position + 1) > std::ssize(sequence->pages);
}

}  // namespace

Scheduler::Scheduler(const RunnerLimits& limits, bool cache_prefixes, PagePool& pages, AdapterPool& adapters)
    : limits_(limits),
      cache_prefixes_(cache_prefixes),
      pages_(pages),
      adapters_(adapters),
      free_slots_(std::min(limits.max_sequences, limits.max_rows)) {
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

void Scheduler::add(Sequence sequence) {
  const RequestId id = sequence.id;
  waiting_.push_back(&sequences_.emplace(id, std::move(sequence)).first->second);
}

void Scheduler::cancel(RequestId id) {
  const auto found = sequences_.find(id);
  if (found != sequences_.end() && !found->second.ended) end(found->second, FinishReason::kCancelled);
}

void Scheduler::fail(Sequence& sequence, const std::string& error) {
  end(sequence, FinishReason::kError, error);
}

bool Scheduler::plan(Step& step, Batch& batch) {
  step.sequences.clear();
  step.has_masks = false;
  batch.entries.clear();
  batch.samples = 0;

  retire_ended();
  if (!reserve_decode_pages()) return false;
  admit();
  prefills_.clear();
  for (Sequence* sequence : running_) {
    if (is_decoding(sequence)) {
      append(*sequence, 1, step, batch);
    } else if (sequence->needs_step()) {
      prefills_.push_back(sequence);
    }
  }
  plan_prefills(step, batch);
  if (batch.entries.empty()) return false;
  ++steps_in_flight_;
  return true;
}

bool Scheduler::reserve_decode_pages() {
  while (std::ranges::count_if(running_, needs_page) > pages_.available()) {
    // Pages cannot be taken from under a step in flight, and its end may free enough of them.
    if (steps_in_flight_ > 0) return false;
    preempt_youngest();
  }
  for (Sequence* sequence : running_) {
    if (needs_page(sequence)) sequence->pages.push_back(pages_.allocate());
  }
  return true;
}

void Scheduler::preempt_youngest() {
  Sequence* sequence = running_.back();
  running_.pop_back();
  vacate(*sequence);
  waiting_.push_front(sequence);
  ++preemptions_;
}

void Scheduler::admit() {
  bool adapter_slots_are_full = false;
  int passed_over = 0, waiting_for_prefixes = 0;
  while (passed_over < waiting() && waiting_for_prefixes < kMaxWaitingForPrefixes && !free_slots_.empty()) {
    Sequence& sequence = *waiting_[passed_over];
    if (!adapter_is_ready(sequence, adapter_slots_are_full)) {
      ++passed_over;
    } else if (prefix_is_being_computed(sequence)) {
      ++passed_over;
      ++waiting_for_prefixes;
    } else if (start(sequence)) {
      waiting_.erase(waiting_.begin() + passed_over);
    } else {
      break;  // Smaller requests behind it must not keep taking the pages that it waits for.
    }
  }
}

bool Scheduler::adapter_is_ready(Sequence& sequence, bool& slots_are_full) {
  if (!sequence.adapter) return true;
  // Once a request finds no slot, those behind it pin none, so that one comes free.
  if (sequence.adapter_slot == kNone && !slots_are_full) {
    sequence.adapter_slot = adapters_.pin(sequence.adapter);
    slots_are_full = sequence.adapter_slot == kNone;
  }
  try {
    return sequence.adapter_slot != kNone && adapters_.is_ready(sequence.adapter_slot);
  } catch (const InputError& error) {
    fail(sequence, error.what());
    return false;
  }
}

// Requests that arrive together often share a long prompt. The first computes it, and the rest reuse it.
bool Scheduler::prefix_is_being_computed(const Sequence& sequence) const {
  if (!cache_prefixes_) return false;
  return std::ranges::any_of(running_, [&](const Sequence* other) {
    const int next_page_end = (other->published_pages + 1) * kPageTokens;
    return next_page_end < std::min(other->prompt_tokens, sequence.length()) &&
           other->adapter == sequence.adapter && other->cache_salt == sequence.cache_salt &&
           std::equal(other->tokens.begin(), other->tokens.begin() + next_page_end, sequence.tokens.begin());
  });
}

bool Scheduler::start(Sequence& sequence) {
  // The last token is always run, since its logits are needed.
  const auto reusable = std::span(sequence.tokens).first(sequence.tokens.size() - 1);
  PagePool::Match match =
      pages_.match(sequence.adapter ? empty_prefix_of(*sequence.adapter) : kBaseModelPrefix,
                   sequence.cache_salt, reusable);
  const int shared_pages = static_cast<int>(match.pages.size());
  const int new_pages = pages_for(sequence.length()) - shared_pages;
  // A spare page for each running sequence keeps the newcomer from being preempted at once.
  if (new_pages + match.idle_pages + std::ssize(running_) > pages_.available()) return false;

  sequence.pages = std::move(match.pages);
  for (const PageId page : sequence.pages) pages_.retain(page);
  for (int i = 0; i < new_pages; ++i) sequence.pages.push_back(pages_.allocate());
  sequence.prefix = match.prefix;
  sequence.published_pages = shared_pages;
  const bool resumes = std::exchange(sequence.position, shared_pages * kPageTokens) > 0;
  if (!resumes) sequence.cached_tokens = sequence.position;
  sequence.slot = free_slots_.back();
  sequence.slot_is_new = true;
  free_slots_.pop_back();
  running_.push_back(&sequence);
  return true;
}

// Short prompts go first, so that a huge one delays nobody. The oldest keeps half the rows, so that it moves.
void Scheduler::plan_prefills(Step& step, Batch& batch) {
  if (prefills_.empty()) return;
  const int decodes = static_cast<int>(batch.entries.size());
  const int rows_while_decoding = std::max(limits_.max_rows_while_decoding, decodes + kPageTokens);
  int rows_left =
      (decodes > 0 ? std::min(limits_.max_rows, rows_while_decoding) : limits_.max_rows) - decodes;

  const Sequence* oldest = prefills_.front();
  int kept_for_oldest = std::min(oldest->backlog(), (rows_left + 1) / 2);
  std::ranges::sort(prefills_, {}, [](const Sequence* s) { return std::pair(s->backlog(), s->id); });
  for (Sequence* sequence : prefills_) {
    if (sequence == oldest) kept_for_oldest = 0;
    const int rows = std::min(sequence->backlog(), rows_left - kept_for_oldest);
    if (rows > 0) append(*sequence, rows, step, batch);
    rows_left -= rows;
  }
}

void Scheduler::append(Sequence& sequence, int rows, Step& step, Batch& batch) {
  const int end = sequence.position + rows;
  const bool sampled = end >= sequence.length();
  StepSequence& part = step.sequences.emplace_back();
  if (sequence.backlog() == 0) {
    part.previous_sample = sequence.last_sample;
  } else {
    part.tokens = std::span(sequence.tokens).subspan(sequence.position, rows);
  }
  part.position = sequence.position;
  part.pages = std::span(sequence.pages).first(pages_for(end));
  part.adapter_slot = sequence.adapter_slot;
  part.sampling = &sequence.sampling;
  part.slot = sequence.slot;
  if (sampled) {
    part.sampled_rows = 1;
    part.seed = sequence.seed;
    part.draw = end - sequence.prompt_tokens;
    part.masked = sequence.token_mask != nullptr;
    part.slot_is_new = std::exchange(sequence.slot_is_new, false);
    part.history = sequence.tokens;
    part.prompt_tokens = sequence.prompt_tokens;
    step.has_masks |= part.masked;
    sequence.last_sample = batch.samples++;
  }
  batch.entries.push_back({&sequence, end, sampled});
  sequence.position = end;
  ++sequence.steps_in_flight;
}

void Scheduler::complete(const Batch& batch, std::span<const Sample> samples) {
  --steps_in_flight_;
  outputs_.reserve(outputs_.size() + samples.size());
  size_t next_sample = 0;
  for (const auto& [sequence, end, sampled] : batch.entries) {
    --sequence->steps_in_flight;
    if (cache_prefixes_) publish_pages(*sequence, end);
    if (sampled && !sequence->ended) emit(*sequence, samples[next_sample]);
    if (sampled) ++next_sample;
  }
}

void Scheduler::abandon_steps(const std::string& error) {
  steps_in_flight_ = 0;
  for (Sequence* sequence : running_) {
    sequence->steps_in_flight = 0;
    if (!sequence->ended) end(*sequence, FinishReason::kError, error).device_fault = true;
  }
  pages_.forget_prefixes();  // A run that went wrong may have written anywhere.
}

void Scheduler::publish_pages(Sequence& sequence, int computed_tokens) {
  // A sequence that ended may have run a token that the host never took.
  const int full_pages = std::min(computed_tokens, sequence.length()) / kPageTokens;
  for (int& page = sequence.published_pages; page < full_pages; ++page) {
    const auto tokens = std::span(sequence.tokens).subspan(static_cast<size_t>(page) * kPageTokens);
    sequence.prefix = pages_.publish(sequence.pages[page], sequence.prefix, sequence.cache_salt,
                                     tokens.first<kPageTokens>());
  }
}

void Scheduler::emit(Sequence& sequence, const Sample& sample) {
  if (!std::isfinite(sample.logprob)) {
    fail(sequence, fmt::format("the logits are not finite; the weights of the {} are damaged or too large",
                               sequence.adapter ? "adapter or the model" : "model"));
    return;
  }
  sequence.tokens.push_back(sample.token);
  Output& output = new_output(sequence);
  output.token = sample.token;
  output.logprob = sample.logprob;
  output.top_logprobs.assign(sample.top.begin(), sample.top.begin() + sequence.sampling.top_logprobs);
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
  return output;
}

Output& Scheduler::end(Sequence& sequence, FinishReason reason, const std::string& error) {
  Output& output = new_output(sequence);
  output.finish_reason = reason;
  output.error = error;
  sequence.ended = true;
  ended_.push_back(&sequence);
  return output;
}

void Scheduler::vacate(Sequence& sequence) {
  pages_.release(sequence.pages);
  sequence.pages.clear();
  free_slots_.push_back(std::exchange(sequence.slot, kNone));
}

void Scheduler::retire_ended() {
  if (ended_.empty()) return;
  const auto is_done = [](const Sequence* s) { return s->ended && s->steps_in_flight == 0; };
  if (std::ranges::any_of(ended_, [](const Sequence* s) { return s->slot == kNone; })) {
    std::erase_if(waiting_, is_done);
  }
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
  retire_ended();
  return std::exchange(outputs_, {});
}

int Scheduler::running() const {
  return static_cast<int>(std::ranges::count(running_, false, &Sequence::ended));
}

}  // namespace vdcores
