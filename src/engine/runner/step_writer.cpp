#include "engine/runner/step_writer.h"

#include <algorithm>

#include "engine/runner/program_cache.h"
#include "ops/linear/linear.h"

namespace vdcores {
namespace {

auto is_below(int limit) {
  return [limit](int index) { return index >= 0 && index < limit; };
}

bool has_its_pages(const StateCounts& state, const StepSequence& sequence) {
  const auto are_right = [&](std::span<const PageId> pages, const WindowPool& pool) {
    return std::ssize(pages) ==
               pages_for(sequence.end()) - first_page_in_window(pool.window, sequence.position) &&
           std::ranges::all_of(pages, is_below(pool.pages));
  };
  return are_right(sequence.pages, {0, state.pages}) &&
         std::ranges::equal(sequence.window_pages, state.windows, are_right);
}

void check(const ProgramFacts& facts, const StepSequence& sequence) {
  require(sequence.rows() > 0 && sequence.position >= 0 &&
              is_below(sequence.rows() + 1)(sequence.sampled_rows) && has_its_pages(facts.state, sequence),
          "a step's sequence has rows that are not in its pages, or pages that are not in the pool");
  require(std::ranges::all_of(sequence.tokens, is_below(facts.model->vocab())) &&
              (sequence.previous_sample == kNone ||
               is_below(facts.tensors.chosen.cols)(sequence.previous_sample)),
          "a step has a token outside the vocabulary of {}", facts.model->vocab());
  for (const Token draft : sequence.drafts)
    require(is_below(kDraftPlacesEnd)(~moved_on(draft, sequence.unsettled)),
            "a step has a draft that has no place");
  require(sequence.unsettled == 0 ||
              (is_below(kMaxSpeculativeTokens + 1)(sequence.unsettled) && sequence.previous_sample != kNone &&
               sequence.previous_sample + sequence.unsettled < facts.verified_rows),
          "a step's sequence has unsettled drafts that the step before cannot have verified");
}

}  // namespace

bool should_split(const ProgramFacts& facts, std::span<const AttentionSequence> sequences) {
  const int cores = facts.schedule.cores > 0 ? facts.schedule.cores : facts.machine.cores;
  const AttentionShape& shape = facts.model->widest_attention;
  return shape.heads > 0 && AttentionPlan::is_worth_splitting(shape, sequences, cores, facts.schedule);
}

StepWriter::StepWriter(const ProgramFacts& facts, const Step& step, bool is_gpu, const AdapterSlots* adapters)
    : step_(step), rows_(facts.state, step.sequences.size()), is_gpu_(is_gpu) {
  int rows = 0;
  sampled_rows_.reserve(step.sequences.size());
  for (const StepSequence& sequence : step.sequences) {
    check(facts, sequence);
    rows_.add(sequence, sequence.position, sequence.rows(), static_cast<int>(sequence.drafts.size()));
    if (sequence.adapter_slot != kNone) add_adapter(adapters, sequence.adapter_slot, {rows, sequence.rows()});
    rows += sequence.rows();
    for (int row = rows - sequence.sampled_rows; row < rows; ++row) sampled_rows_.push_back(row);
  }
  require(rows > 0 && rows <= facts.tensors.hidden.rows && samples() <= facts.tensors.chosen.cols,
          "a step of {} rows and {} samples is beyond the runner's limits", rows, samples());

  const bool verifies = step.longest_draft() > 0;
  const auto decodes_once = [](const StepSequence& s) {
    return s.tokens.size() <= 1 && s.draws() == s.rows();
  };
  require(!verifies || (rows <= facts.verified_rows && std::ranges::all_of(step.sequences, decodes_once)),
          "a step with drafts has too many rows, or a sequence that does not draw from one token");

  const bool is_whole = rows <= most_decode_rows(facts.machine, facts.schedule) && rows == samples() &&
                        (verifies || rows == std::ssize(step.sequences)) &&
                        (lora_tiles_.empty() || decodes_with_adapters(facts.schedule));
  const bool decodes = is_whole && !verifies;
  const int bucket = row_bucket(is_whole ? rows : std::max(rows, kNarrowRows + 1), is_gpu);
  if (decodes) rows_.pad_to(bucket);
  if (verifies) rows_.attend_one_by_one(is_whole ? bucket : 0);
  layers_key_ = {is_whole ? Stage::kWhole : Stage::kLayers,
                 {bucket,
                  decodes    ? AttentionMode::kDecode
                  : is_whole ? AttentionMode::kVerify
                             : prompt_mode(facts.schedule),
                  bucket <= kMostSplitRows && should_split(facts, rows_.attending())}};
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
  format.begin(table);
  for (int word = format.tokens; const StepSequence& sequence : step_.sequences) {
    if (sequence.previous_sample != kNone) table.set(word++, ~sequence.previous_sample);
    for (const Token token : sequence.tokens) table.set(word++, token);
    for (const Token draft : sequence.drafts) table.set(word++, draft);
  }
  rows_.write(format, table);
  for (const auto& [kind, plan] : format.lora) plan.write(lora_tiles_.at(kind), table);
}

int StepWriter::patch_layers(const StepFormat& format, StepTable& table, PatchedTables& patched) const {
  for (int first = format.tokens; const StepSequence& sequence : step_.sequences) {
    for (int word = first; sequence.unsettled > 0 && word < first + sequence.rows(); ++word)
      patched.vary(word, sequence, [&](int accepted) { return moved_on(table.words()[word], accepted); });
    first += sequence.rows();
  }
  rows_.vary(format, table, patched);
  return patched.add(table);
}

ProgramKey StepWriter::head_key() const { return {Stage::kHead, {row_bucket(samples(), is_gpu_)}}; }

void StepWriter::write_head(const StepFormat& format, StepTable& table) const {
  format.begin(table);
  for (int word = format.tokens; const int row : sampled_rows_) table.set(word++, row);
}

}  // namespace vdcores
