#include "engine/fake_runner.h"

#include <gtest/gtest.h>

#include <numeric>
#include <set>
#include <source_location>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "engine/toy_model.h"

namespace vdcores {
namespace {

void expect(bool holds, std::source_location where = std::source_location::current()) {
  if (!holds)
    ADD_FAILURE_AT(where.file_name(), static_cast<int>(where.line())) << "Runner's contract was broken";
}

}  // namespace

FakeRunner::FakeRunner(RunnerLimits limits, std::shared_ptr<DraftMethod> method)
    : limits_(std::move(limits)),
      method_(std::move(method)),
      kv_(static_cast<size_t>(limits_.pages) * kPageTokens),
      blocks_(limits_.max_sequences),
      block_copies_(limits_.block_copies + 1),
      penalties_(limits_.max_sequences),
      adapter_slots_(limits_.adapter_slots) {
  for (const WindowPool& pool : limits_.windows) window_kv_.emplace_back(pool.pages * kPageTokens);
}

void FakeRunner::submit(const Step& step) {
  if (std::exchange(fault_next_submit, false)) {
    queue_.clear();
    throw DeviceError("the step table is wrong");
  }
  expect(queue_.size() < kMaxStepsInFlight);
  expect(queue_.empty() || !queue_.back().awaits_draws);
  QueuedStep queued{.awaits_draws = step.draws_later, .keeps_logits = step.keeps_logits};
  const bool has_drafts = step.longest_draft() > 0;
  expect(!has_drafts || !method_->traits().needs_preparing || shapes.back().prepares_drafts);
  StepShape& shape = queued.shape = {.steps_ahead = static_cast<int>(queue_.size()),
                                     .prepares_drafts = step.prepares_drafts};
  int samples = 0;
  std::set<int> slots;
  for (const StepSequence& part : step.sequences) {
    check_part(part);
    check_unsettled(part);
    expect(slots.insert(part.slot).second);
    queued.parts.push_back({part,
                            {part.tokens.begin(), part.tokens.end()},
                            {part.pages.begin(), part.pages.end()},
                            {part.history.begin(), part.history.end()},
                            part.rows(),
                            part.sampling->top_logprobs,
                            part.sampling->prompt_logprobs.value_or(0),
                            {part.scored_tokens.begin(), part.scored_tokens.end()}});
    expect(!has_drafts || (part.tokens.size() <= 1 && part.draws() == part.rows()));
    expect(step.draws_later ||
           !(part.masked || part.unsettled > 0 || (step.prepares_drafts && part.previous_sample != kNone)));
    queued.parts.back().first_position = part.position;
    shape.unsettled += part.unsettled;
    shape.drafts += queued.parts.back().drafts = static_cast<int>(part.drafts.size());
    for (const auto pages : part.window_pages)
      queued.parts.back().window_pages.emplace_back(pages.begin(), pages.end());
    highest_page = std::max(highest_page, std::ranges::max(part.pages));
    samples += part.sampled_rows;
    shape.rows += part.rows();
    shape.device_tokens += part.previous_sample == kNone ? 0 : 1;
    ++shape.sequences;
  }
  expect(shape.rows > 0 && shape.rows <= limits_.max_rows);
  expect(shape.sequences <= limits_.max_sequences);
  expect(samples <= (has_drafts ? limits_.max_verified_rows : limits_.max_sequences));
  shapes.push_back(shape);
  queue_.push_back(std::move(queued));
  check_writes_are_private(queue_.back());
}

void FakeRunner::check_part(const StepSequence& part) const {
  const int end = part.end();
  expect(part.rows() > 0 && part.sampled_rows <= part.rows() && end <= limits_.max_model_len);
  expect(part.tokens.empty() == (part.previous_sample != kNone));
  expect(std::ssize(part.pages) == pages_for(end));
  expect(std::ranges::all_of(part.pages, [&](PageId page) { return page > 0 && page < limits_.pages; }));
  expect(std::ranges::equal(part.window_pages, limits_.windows, [&](auto pages, const WindowPool& pool) {
    return std::ssize(pages) == pages_for(end) - first_page_in_window(pool.window, part.position) &&
           std::ranges::min(pages) > 0;
  }));
  expect(std::ssize(part.scored_tokens) <= part.sampled_rows);
  expect(part.slot >= 0 && part.slot < limits_.max_sequences);
  expect(!part.slot_is_new || std::ssize(part.history) == end);
  expect(part.adapter_slot == kNone || adapter_slots_.at(part.adapter_slot).polls_left == 0);
}

void FakeRunner::check_unsettled(const StepSequence& part) const {
  int drafts_in_flight = 0;
  for (const QueuedStep& step : queue_)
    for (const Part& earlier : step.parts)
      if (earlier.fields.slot == part.slot) drafts_in_flight = earlier.drafts;
  expect(part.unsettled == drafts_in_flight);
}

// No other sequence, in this step or the one before, may name a page that a sequence writes.
void FakeRunner::check_writes_are_private(const QueuedStep& step) const {
  std::map<PageId, const Part*> writers;
  for (const Part& part : step.parts) {
    for (const PageId page : std::span(part.pages).subspan(part.fields.position / kPageTokens)) {
      writers[page] = &part;
    }
  }
  for (const QueuedStep& other : queue_) {
    for (const Part& reader : other.parts) {
      for (const PageId page : reader.pages) {
        const auto writer = writers.find(page);
        if (writer == writers.end()) continue;
        const StepSequence& fields = writer->second->fields;
        expect(fields.slot == reader.fields.slot && fields.position >= reader.fields.position);
      }
    }
  }
}

void FakeRunner::submit_draws(const Step& step, std::span<const uint32_t> masks) {
  expect(queue_.size() == 1);
  QueuedStep& queued = queue_.at(0);
  expect(std::exchange(queued.awaits_draws, false));
  expect(std::ranges::equal(step.sequences, queued.parts, [](const StepSequence& settled, const Part& part) {
    return settled.previous_sample == kNone && settled.unsettled == 0 && !settled.tokens.empty() &&
           settled.position == part.fields.position && settled.draw == part.fields.draw;
  }));
  queued.masks.assign(masks.begin(), masks.end());
}

std::span<const Sample> FakeRunner::collect() {
  const QueuedStep step = std::move(queue_.at(0));
  queue_.pop_front();
  expect(!step.awaits_draws);
  step_time_ = time_of(step.shape);
  const std::vector<Sample> previous = std::exchange(samples_, {});
  sampled_contexts_.clear();
  if (std::exchange(fault_next_collect, false)) {
    queue_.clear();
    for (auto* state : {&kv_, &blocks_, &block_copies_}) std::ranges::fill(*state, 0xBAD);
    for (auto& state : window_kv_) std::ranges::fill(state, 0xBAD);
    throw DeviceError("SM 3 waited too long");
  }
  std::span<const uint32_t> masks = step.masks;
  for (const Part& part : step.parts) {
    const StepSequence& fields = part.fields;
    if (fields.position == 0) blocks_.at(fields.slot) = 0;
    if (fields.copy_to_restore != kNone) blocks_.at(fields.slot) = block_copies_.at(fields.copy_to_restore);
  }
  for (const Part& part : step.parts) run(part, previous, masks);
  for (const Part& part : step.parts)
    if (part.fields.copy_to_save != kNone)
      block_copies_.at(part.fields.copy_to_save) = blocks_.at(part.fields.slot);
  expect(masks.empty());
  for (QueuedStep& next : queue_)
    for (Part& part : next.parts) {
      StepSequence& fields = part.fields;
      const int accepted = fields.unsettled > 0 ? samples_.at(fields.previous_sample).accepted : 0;
      fields.previous_sample += accepted, fields.position += accepted, fields.draw += accepted;
    }
  if (!step.keeps_logits) sampled_contexts_.clear();
  return samples_;
}

uint64_t& FakeRunner::entry(const Part& part, int position) {
  return kv_.at(part.pages.at(position / kPageTokens) * kPageTokens + position % kPageTokens);
}

void FakeRunner::run_other_state(const Part& part, int position, uint64_t context_before) {
  if (limits_.has_blocks) {
    const uint64_t context = toy::mix(context_before, entry(part, position));
    expect(std::exchange(blocks_.at(part.fields.slot), context) == context_before);
  }
  for (size_t pool = 0; pool < limits_.windows.size(); ++pool) {
    const int window = limits_.windows[pool].window,
              first = first_page_in_window(window, part.first_position);
    const auto in_window = [&](int at) -> uint64_t& {
      return window_kv_[pool].at(part.window_pages[pool].at(at / kPageTokens - first) * kPageTokens +
                                 at % kPageTokens);
    };
    in_window(position) = entry(part, position);
    for (int at = std::max(0, position + 1 - window); at < position; ++at)
      expect(in_window(at) == entry(part, at));
  }
}

void FakeRunner::run(const Part& part, std::span<const Sample> previous, std::span<const uint32_t>& masks) {
  const StepSequence& fields = part.fields;
  expect(fields.previous_sample < std::ssize(previous));
  if (fields.adapter_slot != kNone) {
    const std::scoped_lock lock(mutex_);
    expect(folders_.contains(adapter_slots_.at(fields.adapter_slot).adapter));
  }
  const uint64_t weights =
      toy::weights_of(fields.adapter_slot == kNone ? "" : adapter_slots_.at(fields.adapter_slot).folder);
  uint64_t& penalties = penalties_.at(fields.slot);
  if (fields.slot_is_new)
    penalties = std::accumulate(part.history.begin(), part.history.end(), uint64_t{0}, toy::mix);

  std::vector<Token> tokens = part.tokens;
  if (tokens.empty()) tokens.push_back(previous[fields.previous_sample].token);
  for (int index = 0; index < part.drafts; ++index)
    tokens.push_back(draft_of(fields.slot, fields.draw + index));

  const size_t first_draw = samples_.size() + part.scored_tokens.size();
  std::vector<std::pair<uint64_t, uint64_t>> after_draws;  // The context, and the penalties.
  uint64_t context = 0;
  for (int position = 0; position < fields.position; ++position)
    context = toy::mix(context, entry(part, position));
  for (int row = 0; row < part.rows; ++row) {
    const Token token = tokens[row];
    const uint64_t written = entry(part, fields.position + row) = toy::kv_entry(context, weights, token);
    run_other_state(part, fields.position + row, context);
    context = toy::mix(context, written);
    const int index = row - (part.rows - fields.sampled_rows);
    if (index < 0) continue;
    const bool is_scored = index < std::ssize(part.scored_tokens);
    const std::span<const uint32_t> mask =
        masks.first(fields.masked && !is_scored ? mask_words(toy::kVocab) : 0);
    masks = masks.subspan(mask.size());
    const int draw = fields.draw + static_cast<int>(after_draws.size());
    Sample& sample = samples_.emplace_back();
    sample.token =
        is_scored ? part.scored_tokens[index] : toy::draw(context, penalties, fields.seed, draw, mask);
    sample.logprob = -toy::logit(context, sample.token);
    for (Token top = 0; top < (is_scored ? part.prompt_logprobs : part.top_logprobs); ++top)
      sample.top.at(top) = {top, -toy::logit(context, top)};
    if (!is_scored) after_draws.emplace_back(context, penalties = toy::mix(penalties, sample.token));
    sampled_contexts_.push_back(context);
  }
  if (after_draws.empty()) return;
  int& accepted = samples_[first_draw].accepted;
  while (accepted < part.drafts && tokens[accepted + 1] == samples_[first_draw + accepted].token) ++accepted;
  samples_[first_draw].matched = match_before(fields.draw + accepted + 1);
  if (part.drafts > 0) std::tie(blocks_.at(fields.slot), penalties) = after_draws[accepted];
}

void FakeRunner::read_logits(int sample, std::span<float> logits) {
  expect(queue_.empty() && logits.size() == toy::kVocab);
  for (Token token = 0; token < toy::kVocab; ++token)
    logits[token] = toy::logit(sampled_contexts_.at(sample), token);
}

AdapterHandle FakeRunner::register_adapter(const std::string& folder) {
  if (folder == kUnsupportedFolder) throw InputError("use_dora is not supported");
  const std::scoped_lock lock(mutex_);
  folders_[next_handle_] = folder;
  return next_handle_++;
}

void FakeRunner::begin_load(AdapterHandle adapter, int slot) {
  expect(adapter_slots_.at(slot).polls_left == 0 && !is_in_flight(slot));
  const std::scoped_lock lock(mutex_);
  adapter_slots_.at(slot) = {adapter, folders_.at(adapter), polls_per_load};
  ++adapter_loads;
}

bool FakeRunner::is_loaded(int slot) {
  AdapterSlot& state = adapter_slots_.at(slot);
  if (state.polls_left > 0 && --state.polls_left > 0) return false;
  if (state.folder != kUnreadableFolder && state.folder != kFaultingFolder) return true;
  if (std::exchange(state, {}).folder == kFaultingFolder) throw DeviceError("cannot copy memory");
  throw InputError("adapter_model.safetensors was cut short");
}

void FakeRunner::unregister(AdapterHandle adapter) {
  const std::scoped_lock lock(mutex_);
  expect(folders_.erase(adapter) == 1);
}

int FakeRunner::registered_adapters() const {
  const std::scoped_lock lock(mutex_);
  return static_cast<int>(folders_.size());
}

bool FakeRunner::is_in_flight(int adapter_slot) const {
  return std::ranges::any_of(queue_, [&](const QueuedStep& step) {
    return std::ranges::any_of(step.parts,
                               [&](const Part& p) { return p.fields.adapter_slot == adapter_slot; });
  });
}

void FakeRunner::set_schedule(const std::string& /*schedule*/) {
  throw std::logic_error("only benchmarks may call this");
}

int64_t FakeRunner::bytes_per_step(std::span<const int> /*contexts*/) const {
  throw std::logic_error("only benchmarks may call this");
}

double FakeRunner::read_roof_ms(int64_t /*bytes*/) {
  throw std::logic_error("only benchmarks may call this");
}

}  // namespace vdcores
