#include "engine/teacher_forcing.h"

#include <algorithm>
#include <deque>
#include <numeric>
#include <set>
#include <thread>
#include <utility>

#include "base/require.h"

namespace vdcores {
namespace {

/// One sequence's state, adapter slot and progress.
class Lane {
 public:
  Lane(const ForcedSequence& sequence, StatePool& state, AdapterPool& adapters)
      : sequence_(sequence), state_(state), adapter_pool_(adapters) {}
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane() {
    state_.release(holdings_);
    if (adapter_slot_ != kNone) adapter_pool_.unpin(adapter_slot_);
  }

  bool take_pages() { return state_.acquire(holdings_, {.tokens = sequence_.tokens}, 0).has_value(); }

  void wait_for_adapter() {
    if (!sequence_.adapter) return;
    while ((adapter_slot_ = adapter_pool_.pin(sequence_.adapter)) == kNone) std::this_thread::yield();
    while (!adapter_pool_.is_ready(adapter_slot_)) std::this_thread::yield();
  }

  [[nodiscard]] int rows_left() const { return static_cast<int>(sequence_.tokens.size()) - position_; }

  /// Cuts `rows` down to what there are pages for.
  int make_room(int rows) { return state_.extend(holdings_, position_, position_ + rows, 0) - position_; }

  /// After each step. A lane keeps its slot, which names its blocks, from its first row to its last.
  void give_back(std::vector<int>& free_slots) {
    if (slot_ == kNone) return;
    state_.trim(holdings_, position_);
    if (rows_left() > 0) return;
    state_.release(holdings_);
    free_slots.push_back(std::exchange(slot_, kNone));
  }

  [[nodiscard]] bool has_slot() const { return slot_ != kNone; }

  StepSequence take(int rows, std::vector<int>& free_slots, const SamplingParams& sampling) {
    if (slot_ == kNone) {
      slot_ = free_slots.back();
      free_slots.pop_back();
    }
    StepSequence part;
    part.tokens = sequence_.tokens.subspan(position_, rows);
    part.position = position_;
    position_ += rows;
    state_.assign(holdings_, part);
    part.adapter_slot = adapter_slot_;
    part.sampled_rows = rows;
    part.sampling = &sampling;
    part.slot = slot_;
    part.slot_is_new = true;
    part.history = sequence_.tokens.first(position_);
    part.prompt_tokens = position_;
    return part;
  }

 private:
  const ForcedSequence& sequence_;
  StatePool& state_;
  AdapterPool& adapter_pool_;
  int position_ = 0;
  int adapter_slot_ = kNone;
  int slot_ = kNone;
  Holdings holdings_;
};

[[noreturn]] void refuse_lack_of_pages(std::span<const ForcedSequence> sequences, const StatePool& state) {
  int64_t pages = 0;
  for (const ForcedSequence& sequence : sequences)
    pages += pages_for(static_cast<int>(sequence.tokens.size()));
  refuse("the sequences need KV for {} tokens, but kv_cache_tokens is {}", pages * kPageTokens,
         state.capacity_tokens());
}

void check_fit(std::span<const ForcedSequence> sequences, const RunnerLimits& limits) {
  std::set<AdapterHandle> adapters;
  for (const auto& [tokens, adapter] : sequences) {
    require(!tokens.empty(), "a sequence is empty");
    require(std::ssize(tokens) <= limits.max_model_len, "a sequence has {} tokens, but max_model_len is {}",
            tokens.size(), limits.max_model_len);
    if (adapter) adapters.insert(*adapter);
  }
  require(std::ssize(adapters) <= limits.adapter_slots, "the sequences use {} adapters, but max_loras is {}",
          adapters.size(), limits.adapter_slots);
}

}  // namespace

std::vector<std::vector<float>> teacher_forced_logits(std::span<const ForcedSequence> sequences,
                                                      int rows_per_step, int vocab_size, Runner& runner,
                                                      StatePool& state, AdapterPool& adapters) {
  const RunnerLimits& limits = runner.limits();
  require(rows_per_step > 0, "rows_per_step must be 1 or more, not {}", rows_per_step);
  check_fit(sequences, limits);

  std::deque<Lane> lanes;
  std::vector<std::vector<float>> logits;
  for (const ForcedSequence& sequence : sequences) {
    if (!lanes.emplace_back(sequence, state, adapters).take_pages()) refuse_lack_of_pages(sequences, state);
    lanes.back().wait_for_adapter();
    logits.emplace_back(sequence.tokens.size() * vocab_size);
  }

  SamplingParams greedy;
  greedy.temperature = 0;
  std::vector<int> free_slots(limits.max_sequences);
  std::iota(free_slots.rbegin(), free_slots.rend(), 0);
  while (std::ranges::any_of(lanes, &Lane::rows_left)) {
    Step step;
    step.keeps_logits = true;
    std::vector<std::span<float>> destinations;  // One for each sample.
    int rows_left = std::min(limits.max_rows, limits.max_sequences);
    for (size_t i = 0; i < lanes.size(); ++i) {
      if (lanes[i].rows_left() == 0 || (!lanes[i].has_slot() && free_slots.empty())) continue;
      const int rows = lanes[i].make_room(std::min({rows_per_step, lanes[i].rows_left(), rows_left}));
      if (rows == 0) continue;
      rows_left -= rows;
      step.sequences.push_back(lanes[i].take(rows, free_slots, greedy));
      const size_t first = step.sequences.back().position;
      for (size_t row = first; row < first + rows; ++row) {
        destinations.push_back(std::span(logits[i]).subspan(row * vocab_size, vocab_size));
      }
    }
    if (step.sequences.empty()) refuse_lack_of_pages(sequences, state);
    runner.submit(step);
    runner.collect();
    for (int i = 0; i < std::ssize(destinations); ++i) runner.read_logits(i, destinations[i]);
    for (Lane& lane : lanes) lane.give_back(free_slots);
  }
  return logits;
}

}  // namespace vdcores
