#include "compiler/graph/step_format.h"

#include "ops/sequence/handlers.h"

namespace vdcores {

void StepFormat::begin(StepTable& table) const {
  table.reset(layout);
  for (const auto& [words, carried] : computed)
    for (int index = 0; index < words.size; ++index) table.set(words.begin + index, ~(carried + index));
}

void StepFormat::write_rows(std::span<const AttentionSequence> sequences, StepTable& table) const {
  if (row_blocks.size == 0) return;
  int row = 0;
  const auto write = [&](const RowInSequence& record, int block) {
    table.set(row_records + row * kWordsOf<RowInSequence>, record);
    table.set(row_blocks.begin + row++, block);
  };
  for (const AttentionSequence& sequence : sequences)
    for (int index = 0; index < sequence.rows; ++index)
      write({sequence.position + index, index == 0, index + 1 == sequence.rows ? sequence.block : -1},
            sequence.block);
  while (row < row_blocks.size) write({0, 1, -1}, 0);
}

}  // namespace vdcores
