#include "engine/runner/stored_texts.h"

#include <algorithm>
#include <utility>

#include "base/require.h"
#include "engine/speculation/method.h"
#include "ops/speculation/speculation.h"

namespace vdcores {

using speculation::LookupRow;
using speculation::Text;

static_assert(speculation::kMostLookedUp == kMaxSpeculativeTokens);

StoredTexts::StoredTexts(int rows, int most_tokens)
    : layout_{DType::kI32, rows, most_tokens + Text::kTileTokens}, rows_(rows) {}

void StoredTexts::forget_ended(const Step& step) {
  for (const StepSequence& sequence : step.sequences)
    if (sequence.slot_is_new)
      std::ranges::replace_if(rows_, [&](const Row& row) { return row.slot == sequence.slot; }, Row{});
}

StoredTexts::Row& StoredTexts::row_for(const StepSequence& sequence, const Step& step) {
  if (const auto own = std::ranges::find(rows_, sequence.slot, &Row::slot); own != rows_.end()) return *own;
  const auto spare = std::ranges::find_if(rows_, [&](const Row& row) {
    return std::ranges::count(step.sequences, row.slot, &StepSequence::slot) == 0;
  });
  require(spare != rows_.end(), "a step looks up drafts for more than {} sequences", rows_.size());
  return *spare = {sequence.slot};
}

void StoredTexts::write(const Step& step, StepTable& table) {
  std::vector<Run> tiles;
  for (int index = 0, sample = 0; const StepSequence& sequence : step.sequences) {
    Row& row = row_for(sequence, step);
    const int size = static_cast<int>(sequence.history.size());
    require(row.tokens <= size && size + Text::kTileTokens <= layout_.cols,
            "a step looks up drafts in a text that has shrunk or is too long");
    const Text text{static_cast<int32_t>(&row - rows_.data()), std::exchange(row.tokens, size), sample,
                    ~draft_of_slot(sequence.slot, 0)};
    tiles.clear();
    for (int tile = text.tiles() - 1; tile >= 0; --tile)
      tiles.push_back({text.row, 1, Text::tile_begin(tile)});
    table.set(
        LookupRow::first_word(index++),
        LookupRow{text,
                  {table.append(sequence.history.subspan(text.first_recent())), size - text.first_recent()},
                  {table.append<Run>(tiles), text.tiles()}});
    sample += sequence.sampled_rows;
  }
}

}  // namespace vdcores
