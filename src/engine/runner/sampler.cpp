#include "engine/runner/sampler.h"

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "base/parallel.h"
#include "compiler/compiler.h"
#include "engine/runner/program_cache.h"
#include "ops/sampling/sampling.h"

namespace vdcores {
namespace {

using sampling::Entry;
using sampling::kTableRowWords;
using sampling::Outcome;
using sampling::TableRow;

static_assert(sampling::kMostRanked == kMaxTopLogprobs);

bool has_penalties(const SamplingParams& params) {
  return params.repetition_penalty != 1 || params.presence_penalty != 0 || params.frequency_penalty != 0;
}

bool draws_plainly(const StepSequence& sequence) {
  if (sequence.draws() == 0) return true;
  const SamplingParams& params = *sequence.sampling;
  return params.temperature == 0 && !sequence.masked && !has_penalties(params) && params.logit_bias.empty() &&
         params.top_logprobs == 0;
}

/// SplitMix64's step, so that neighbouring seeds and draws give unrelated keys.
uint64_t scramble(uint64_t bits) {
  bits += 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

sampling::Options options_of(const StepSequence& sequence, int ahead) {
  const SamplingParams& params = *sequence.sampling;
  const bool is_random = params.temperature > 0, penalized = has_penalties(params);
  const std::array<uint32_t, 2> noise = noise_of(sequence, ahead);
  return {.temperature = params.temperature,
          .coldness = is_random ? 1 / params.temperature : 0,
          .top_k = is_random ? params.top_k : 0,
          .top_p = is_random && params.top_p < 1 ? params.top_p : 0,
          .min_p_reach = -std::log(params.min_p),
          .noise = {noise[0], noise[1]},
          .ranked = params.top_logprobs,
          .biases = static_cast<int32_t>(params.logit_bias.size()),
          .penalized = penalized ? 1 : 0,
          .slot = sequence.slot,
          .is_new = penalized && sequence.slot_is_new ? 1 : 0,
          .repetition = params.repetition_penalty,
          .presence = params.presence_penalty,
          .frequency = params.frequency_penalty};
}

void append_usages(const StepSequence& sequence, std::vector<Entry>& entries) {
  std::map<Token, int32_t> usages;
  for (int position = 0; const Token token : sequence.history) {
    if (position++ < sequence.prompt_tokens) {
      usages[token] = sampling::Usage::kInPrompt;
    } else {
      usages[token] += sampling::Usage::kInReply;
    }
  }
  for (const auto& [token, usage] : usages) entries.push_back({token, usage});
}

template <class Record>
ListHead append_list(StepTable& table, std::span<const Record> records) {
  return {table.append(records), static_cast<int32_t>(records.size())};
}

/// Of the sampler's own tensors.
struct Layouts {
  explicit Layouts(const Layout& logits)
      : scores{DType::kF32, logits.rows, sampling::padded_vocab(logits.cols)},
        usages{DType::kI32, scores.rows, scores.cols},
        tokens{DType::kI32, 1, logits.rows},
        outcomes{DType::kF32, logits.rows, Outcome::kWords} {}

  Layout scores, usages, tokens, outcomes;
};

void add_draws(Graph& graph, const Layout& logits, int rows, int searches, int drawable, int draft_places) {
  const Layouts layouts(logits);
  sampling::Tensors tensors{.logits = graph.state("logits", logits),
                            .scores = graph.state("scores", layouts.scores),
                            .usages = graph.state("usages", layouts.usages),
                            .last_drawn = graph.state("last_drawn", layouts.tokens),
                            .tokens = graph.state("chosen", layouts.tokens),
                            .outcomes = graph.argument("outcomes", layouts.outcomes)};
  if (draft_places > 0) tensors.carried = graph.state("carried", {DType::kI32, 1, draft_places});
  sampling::draw_tokens(graph, tensors, rows, searches, drawable);
}

}  // namespace

bool needs_sampler(const Step& step) {
  return std::ranges::any_of(step.sequences, [](const StepSequence& sequence) {
    return !sequence.scored_tokens.empty() || !draws_plainly(sequence);
  });
}

bool counts_after_accepting(const StepSequence& sequence) {
  return has_penalties(*sequence.sampling) && !sequence.slot_is_new;
}

std::array<uint32_t, 2> noise_of(const StepSequence& sequence, int ahead) {
  const uint64_t key = scramble(scramble(sequence.seed) + static_cast<uint64_t>(sequence.draw + ahead));
  return {static_cast<uint32_t>(key), static_cast<uint32_t>(key >> 32)};
}

Sampler::Sampler(Backend& backend, const Source& source, const Schedule& schedule)
    : backend_(backend),
      source_(source),
      schedule_(schedule),
      scores_(backend.allocate(Layouts(source.layout).scores.bytes())),
      usages_(backend.allocate(Layouts(source.layout).usages.bytes())),
      last_drawn_(backend.allocate(Layouts(source.layout).tokens.bytes())) {}

std::shared_ptr<Executable> Sampler::load(const Key& key) const {
  Graph graph(backend_.machine(), schedule_);
  add_draws(graph, source_.layout, key.rows, key.searches, source_.drawable,
            key.verifies ? source_.draft_places : 0);
  return backend_.load(VerifiedProgram(compile(graph)),
                       [this](const Tensor& tensor) { return address_of(tensor); });
}

speculation::AcceptanceTensors Sampler::declare_shared(Graph& graph, const Layout& logits, int draft_places) {
  const Layouts layouts(logits);
  return {.carried = graph.state("carried", {DType::kI32, 1, draft_places}),
          .usages = graph.state("usages", layouts.usages),
          .last_drawn = graph.state("last_drawn", layouts.tokens)};
}

std::byte* Sampler::address_of(const Tensor& tensor) const {
  const std::map<std::string, std::byte*> addresses{
      {"logits", source_.logits},        {"scores", scores_.get()},  {"usages", usages_.get()},
      {"last_drawn", last_drawn_.get()}, {"chosen", source_.chosen}, {"carried", source_.chosen}};
  return addresses.at(tensor.name);
}

std::vector<KernelSpec> Sampler::kernels(const Layout& logits, const Machine& machine,
                                         const Schedule& schedule, int draft_places) {
  std::vector<KernelSpec> specs;
  for (int searches = 0; searches <= sampling::kMostSearches; ++searches)
    for (const int places : {0, draft_places}) {
      Graph graph(machine, schedule);
      add_draws(graph, logits, 1, searches, logits.cols, places);
      specs.push_back(KernelSpec::of(graph.nodes(), graph.machine()));
    }
  return specs;
}

void Sampler::load_all() {
  std::vector<Key> keys;
  for (int rows = 1; rows <= source_.layout.rows; rows = row_bucket(rows + 1, backend_.is_gpu()))
    for (int searches = 0; searches <= sampling::kMostSearches; ++searches) {
      keys.push_back({rows, searches});
      if (source_.draft_places > 0 && rows > 1 && rows <= kMostVerifiedRows)
        keys.push_back({rows, searches, true});
    }
  std::erase_if(keys, [&](const Key& key) { return programs_.contains(key); });
  std::vector<std::shared_ptr<Executable>> loaded(keys.size());
  parallel_for(keys.size(), [&](size_t index) { loaded[index] = load(keys[index]); });
  for (size_t index = 0; index < keys.size(); ++index) {
    backend_.reserve_arena(*loaded[index]);
    programs_[keys[index]] = loaded[index];
  }
}

void Sampler::set_schedule(const Schedule& schedule) {
  schedule_ = schedule;
  programs_.clear();
}

Buffer Sampler::allocate_outcomes() const {
  return backend_.allocate_results(Layouts(source_.layout).outcomes.bytes());
}

void Sampler::prepare(const Step& step) {
  int samples = 0;
  for (const StepSequence& sequence : step.sequences) samples += sequence.sampled_rows;
  key_ = {
      .rows = row_bucket(samples, backend_.is_gpu()),
      .verifies = step.longest_draft() > 0 && std::ranges::any_of(step.sequences, counts_after_accepting)};
  require(samples > 0 && key_.rows <= source_.layout.rows,
          "a step of {} samples is beyond the sampler's limits", samples);

  TableLayout layout;
  layout.reserve(key_.rows * kTableRowWords);
  table_.reset(layout);
  masked_rows_.clear();
  for (int row = 0; const StepSequence& sequence : step.sequences) {
    require(sequence.draws() >= 0, "a step's sequence scores more tokens than it samples");
    for (const Token token : sequence.scored_tokens)
      write_scored_row(row++, token, sequence.sampling->prompt_logprobs.value_or(0));
    if (!draws_plainly(sequence))
      for (int ahead = 0; ahead < sequence.draws(); ++ahead) write_row(row + ahead, sequence, ahead);
    row += sequence.draws();
  }
}

void Sampler::write_scored_row(int row, Token token, int ranked) {
  require(token >= 0 && token < source_.layout.cols && ranked >= 0 && ranked <= kMaxTopLogprobs,
          "a step scores a token outside the vocabulary, or has prompt_logprobs out of range");
  table_.set(row * kTableRowWords, TableRow{.options = {.ranked = ranked, .forced = token + 1}});
}

void Sampler::write_row(int row, const StepSequence& sequence, int ahead) {
  const sampling::Options options = options_of(sequence, ahead);
  // The verifier cannot see what a table points at.
  require(sequence.draws() == 1 + std::ssize(sequence.drafts) && options.slot >= 0 &&
              options.slot < source_.layout.rows && options.ranked >= 0 && options.ranked <= kMaxTopLogprobs,
          "a step's sequence draws more than one token beside its drafts, or has a slot or top_logprobs out "
          "of range");
  key_.searches = std::max(key_.searches, options.searches());
  if (sequence.masked) masked_rows_.push_back(row);

  std::vector<Entry> entries;
  for (const auto& [token, bias] : sequence.sampling->logit_bias)
    entries.push_back({token, bit_cast<int32_t>(bias)});
  if (options.is_new != 0) append_usages(sequence, entries);
  const bool counts_later = key_.verifies && counts_after_accepting(sequence);
  if (counts_later) {
    entries.push_back({sequence.tokens.front(), 0});
    for (const Token draft : sequence.drafts.first(ahead)) entries.push_back({draft, 0});
  }
  TableRow record{.options = options, .entries = append_list<Entry>(table_, entries)};
  if (counts_later) record.options.penalized = 0;  // or each of its rows would claim to have drawn last
  const Run usages[] = {{options.slot, 1, 0}};
  if (options.penalized != 0 && options.is_new == 0) record.usages = append_list<Run>(table_, usages);
  table_.set(row * kTableRowWords, record);
}

void Sampler::launch(std::span<const uint32_t> masks, std::byte* outcomes) {
  const size_t words = mask_words(source_.layout.cols);
  require(masks.size() == masked_rows_.size() * words,
          "{} masked samples need {} words each, but there are {} in all", masked_rows_.size(), words,
          masks.size());
  for (size_t index = 0; index < masked_rows_.size(); ++index)
    table_.set_list(word_of(masked_rows_[index] * kTableRowWords, offsetof(TableRow, mask)),
                    masks.subspan(index * words, words));
  std::shared_ptr<Executable>& program = programs_[key_];
  if (!program) program = load(key_);
  backend_.launch(program, {table_.words(), {outcomes}});
}

Sample Sampler::read(const std::byte* outcomes, int sample, float log_total) {
  const Outcome& outcome = reinterpret_cast<const Outcome*>(outcomes)[sample];
  Sample result{static_cast<Token>(outcome.drawn.token), outcome.logit - log_total};
  result.rank = static_cast<int>(outcome.kept);
  std::ranges::transform(outcome.highest, result.top.begin(), [&](const sampling::Ranked& ranked) {
    return TokenLogprob{static_cast<Token>(ranked.token), ranked.value - log_total};
  });
  return result;
}

}  // namespace vdcores
