#include "engine/teacher_forcing.h"

#include <algorithm>
#include <deque>
#include <set>
#include <thread>

#include "base/require.h"

namespace vdcores {
namespace {

/// One sequence's pages, adapter slot and progress.
class Lane {
 public:
  Lane(const ForcedSequence& sequence, PagePool& pages, AdapterPool& adapters)
      : sequence_(sequence), page_pool_(pages), adapter_pool_(adapters), pages_(pages_for(rows_left())) {
    for (PageId& page : pages_) page = pages.allocate();
  }
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane() {
    page_pool_.release(pages_);
    if (adapter_slot_ != kNone) adapter_pool_.unpin(adapter_slot_);
  }

  void wait_for_adapter() {
    if (!sequence_.adapter) return;
    while ((adapter_slot_ = adapter_pool_.pin(sequence_.adapter)) == kNone) std::this_thread::yield();
    while (!adapter_pool_.is_ready(adapter_slot_)) std::this_thread::yield();
  }

  [[nodiscard]] int rows_left() const { return static_cast<int>(sequence_.tokens.size()) - position_; }

  StepSequence take(int rows, int slot, const SamplingParams& sampling) {
    StepSequence part;
    part.tokens = sequence_.tokens.subspan(position_, rows);
    part.position = position_;
    position_ += rows;
    part.pages = std::span(pages_).first(pages_for(position_));
    part.adapter_slot = adapter_slot_;
    part.sampled_rows = rows;
    part.sampling = &sampling;
    part.slot = slot;
    part.slot_is_new = true;
    part.history = sequence_.tokens.first(position_);
    part.prompt_tokens = position_;
    return part;
  }

 private:
  const ForcedSequence& sequence_;
  PagePool& page_pool_;
  AdapterPool& adapter_pool_;
  int position_ = 0;
  int adapter_slot_ = kNone;
  std::vector<PageId> pages_;
};

void check_fit(std::span<const ForcedSequence> sequences, const RunnerLimits& limits, const PagePool& pool) {
  int64_t pages = 0;
  std::set<AdapterHandle> adapters;
  for (const auto& [tokens, adapter] : sequences) {
    require(!tokens.empty(), "a sequence is empty");
    require(std::ssize(tokens) <= limits.max_model_len, "a sequence has {} tokens, but max_model_len is {}",
            tokens.size(), limits.max_model_len);
    pages += pages_for(static_cast<int>(tokens.size()));
    if (adapter) adapters.insert(*adapter);
  }
  require(pages <= pool.available(), "the sequences need KV for {} tokens, but kv_cache_tokens is {}",
          pages * kPageTokens, int64_t{pool.available()} * kPageTokens);
  require(std::ssize(adapters) <= limits.adapter_slots, "the sequences use {} adapters, but max_loras is {}",
          adapters.size(), limits.adapter_slots);
}

}  // namespace

std::vector<std::vector<float>> teacher_forced_logits(std::span<const ForcedSequence> sequences,
                                                      int rows_per_step, int vocab_size, Runner& runner,
                                                      PagePool& pages, AdapterPool& adapters) {
  const RunnerLimits& limits = runner.limits();
  require(rows_per_step > 0, "rows_per_step must be 1 or more, not {}", rows_per_step);
  check_fit(sequences, limits, pages);

  std::deque<Lane> lanes;
  std::vector<std::vector<float>> logits;
  for (const ForcedSequence& sequence : sequences) {
    lanes.emplace_back(sequence, pages, adapters).wait_for_adapter();
    logits.emplace_back(sequence.tokens.size() * vocab_size);
  }

  SamplingParams greedy;
  greedy.temperature = 0;
  while (true) {
    Step step;
    step.keeps_logits = true;
    std::vector<std::span<float>> destinations;  // One for each sample.
    int rows_left = std::min(limits.max_rows, limits.max_sequences);
    for (size_t i = 0; i < lanes.size(); ++i) {
      const int rows = std::min({rows_per_step, lanes[i].rows_left(), rows_left});
      if (rows == 0) continue;
      rows_left -= rows;
      step.sequences.push_back(lanes[i].take(rows, static_cast<int>(step.sequences.size()), greedy));
      const size_t first = step.sequences.back().position;
      for (size_t row = first; row < first + rows; ++row) {
        destinations.push_back(std::span(logits[i]).subspan(row * vocab_size, vocab_size));
      }
    }
    if (step.sequences.empty()) return logits;
    runner.submit(step);
    runner.collect();
    for (int i = 0; i < std::ssize(destinations); ++i) runner.read_logits(i, destinations[i]);
  }
}

}  // namespace vdcores
