#include "compiler/graph/step_format.h"

#include "ops/sequence/handlers.h"

namespace vdcores {

void StepFormat::begin(StepTable& table) const {
  table.reset(layout);
  for (const auto& [words, carried] : computed)
    for (int index = 0; index < words.size; ++index) table.set(words.begin + index, ~(carried + index));
}

void StepFormat::write_rows(std::span<const AttentionSequence> sequences, StepTable& table) const {
  for (const auto& [shape, plan] : delta) plan.write(sequences, table);
  if (row_blocks.size == 0) return;
  int row = 0;
  const auto write = [&](const RowInSequence& record, int before) {
    table.set(row_records + row * kWordsOf<RowInSequence>, record);
    table.set(row_blocks.begin + row++, before);
  };
  for (const AttentionSequence& sequence : sequences) {
    const auto place_of = [&](int index) {
      return sequence.block * kept_rows + (sequence.position + index + kept_rows) % kept_rows;
    };
    for (int index = 0; index < sequence.rows; ++index)
      write(
          {sequence.position + index, index == 0, index + kept_rows >= sequence.rows ? place_of(index) : -1},
          place_of(-1));
  }
  while (row < row_blocks.size) write({0, 1, -1}, 0);
}

}  // namespace vdcores
