#include "engine/runner/step_writer.h"

#include <algorithm>

#include "engine/runner/program_cache.h"
#include "ops/linear/linear.h"

namespace vdcores {
namespace {

static_assert(kPageTokens == kPageRows);

void check(const ProgramFacts& facts, const StepSequence& sequence) {
  const auto is_below = [](int limit) { return [limit](int index) { return index >= 0 && index < limit; }; };
  require(sequence.rows() > 0 && sequence.position >= 0 &&
              is_below(sequence.rows() + 1)(sequence.sampled_rows) &&
              std::ssize(sequence.pages) == ceil_div(sequence.position + sequence.rows(), kPageTokens) &&
              std::ranges::all_of(sequence.pages, is_below(facts.pages)),
          "a step's sequence has rows that are not in its pages, or pages that are not in the pool");
  require(std::ranges::all_of(sequence.tokens, is_below(facts.config.vocab)) &&
              (sequence.previous_sample == kNone ||
               is_below(facts.tensors.chosen.cols)(sequence.previous_sample)),
          "a step has a token outside the vocabulary of {}", facts.config.vocab);
}

bool should_split(const ProgramFacts& facts, std::span<const AttentionSequence> sequences) {
  const int cores = facts.schedule.cores > 0 ? facts.schedule.cores : facts.machine.cores;
  const std::vector<int>& windows = facts.config.windows;
  const auto widest =
      std::ranges::max_element(windows, {}, [](int window) { return window > 0 ? window : kNoWindow; });
  const AttentionShape shape = attention_shape(facts.config, static_cast<int>(widest - windows.begin()));
  return AttentionPlan::is_worth_splitting(shape, sequences, cores, facts.schedule);
}

}  // namespace

StepWriter::StepWriter(const ProgramFacts& facts, const Step& step, bool is_gpu, const AdapterSlots* adapters)
    : step_(step), is_gpu_(is_gpu) {
  int rows = 0;
  for (const StepSequence& sequence : step.sequences) {
    check(facts, sequence);
    sequences_.push_back({sequence.rows(), sequence.position});
    if (sequence.adapter_slot != kNone) add_adapter(adapters, sequence.adapter_slot, {rows, sequence.rows()});
    rows += sequence.rows();
    for (int row = rows - sequence.sampled_rows; row < rows; ++row) sampled_rows_.push_back(row);
  }
  require(rows > 0 && rows <= facts.tensors.hidden.rows && samples() <= facts.tensors.chosen.cols,
          "a step of {} rows and {} samples is beyond the runner's limits", rows, samples());

  const bool decodes = rows <= kNarrowRows && rows == std::ssize(sequences_) && rows == samples();
  const int bucket = row_bucket(decodes ? rows : std::max(rows, kNarrowRows + 1), is_gpu);
  if (decodes) sequences_.resize(bucket, {.rows = 1});
  layers_key_ = {decodes ? Stage::kWhole : Stage::kLayers,
                 {bucket, decodes ? AttentionMode::kDecode : AttentionMode::kCausal,
                  bucket <= kMostSplitRows && should_split(facts, sequences_)}};
  int& depth = layers_key_.shape.lora_depth;
  for (const auto& [kind, tiles] : lora_tiles_) depth = std::max(depth, LoraPlan::depth_for(bucket, tiles));
}

void StepWriter::add_adapter(const AdapterSlots* adapters, int slot, Span rows) {
  require(adapters != nullptr, "a step names adapter slot {}, and there are no slots", slot);
  for (const auto& [kind, tiles] : adapters->tiles(slot)) {
    std::vector<Span>& by_row = lora_tiles_[kind];
    by_row.resize(rows.begin);
    by_row.resize(rows.end(), tiles);
  }
}

void StepWriter::write_layers(const StepFormat& format, StepTable& table) {
  constexpr PageId kPaddingPages[] = {0};
  table.reset(format.layout);
  int word = format.tokens;
  for (size_t index = 0; index < sequences_.size(); ++index) {
    if (index >= step_.sequences.size()) {
      sequences_[index].pages = table.append<PageId>(kPaddingPages);
      continue;
    }
    const StepSequence& sequence = step_.sequences[index];
    sequences_[index].pages = table.append(sequence.pages);
    if (sequence.previous_sample != kNone) table.set(word++, ~sequence.previous_sample);
    for (const Token token : sequence.tokens) table.set(word++, token);
  }
  for (const auto& [window, plan] : format.attention) plan.write(sequences_, table);
  for (const auto& [kind, plan] : format.lora) plan.write(lora_tiles_.at(kind), table);
}

ProgramKey StepWriter::head_key() const { return {Stage::kHead, {row_bucket(samples(), is_gpu_)}}; }

void StepWriter::write_head(const StepFormat& format, StepTable& table) const {
  table.reset(format.layout);
  for (int word = format.tokens; const int row : sampled_rows_) table.set(word++, row);
}

}  // namespace vdcores
