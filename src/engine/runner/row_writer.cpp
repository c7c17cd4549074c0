#include "engine/runner/row_writer.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "engine/runner/state_memory.h"
#include "engine/runner/unsettled_rows.h"

namespace vdcores {

static_assert(kPageTokens == kPageRows && kMaxSpeculativeTokens < kMostFreshRows);

RowWriter::RowWriter(const StateCounts& state, size_t sequences, Sight sight) : state_(state), sight_(sight) {
  sequences_.reserve(std::bit_ceil(sequences));
  owners_.reserve(sequences);
}

void RowWriter::add(const StepSequence& owner, int position, int rows, int drafts) {
  sequences_.push_back(
      {.rows = rows, .position = position, .block = block_of_slot(owner.slot), .drafts = drafts});
  owners_.push_back(&owner);
}

std::span<const AttentionSequence> RowWriter::attending() {
  if (sight_ == Sight::kNothing) return {};
  if (!one_by_one_) return sequences_;
  attending_.clear();
  for (const AttentionSequence& sequence : sequences_)
    for (int row = 0; row < sequence.rows; ++row)
      attending_.push_back(
          {.rows = 1,
           .position = sequence.position + (sight_ == Sight::kAllRows ? sequence.rows - 1 : row),
           .pages = sequence.pages,
           .earlier = padded_rows_ > 0 ? row : 0});
  while (std::ssize(attending_) < padded_rows_) attending_.push_back({.rows = 1, .pages = padding_pages_});
  return attending_;
}

void RowWriter::list_pages(int pool, StepTable& table) {
  constexpr PageId kPaddingPages[] = {0};
  padding_pages_ = table.append<PageId>(kPaddingPages);
  for (size_t index = 0; index < sequences_.size(); ++index) {
    int& offset = sequences_[index].pages;
    if (index >= owners_.size()) {
      offset = padding_pages_;
    } else if (const StepSequence& owner = *owners_[index]; pool < 0) {
      offset = table.append(owner.pages);
    } else {
      offset = table.append(owner.window_pages[pool]) -
               first_page_in_window(state_.windows[pool].window, owner.position);
    }
  }
}

// Rows that attend from other positions than their own are still turned and appended at their own.
void RowWriter::place_rows(const AttentionPlan& plan, StepTable& table) const {
  for (int row = 0; const AttentionSequence& sequence : sequences_)
    for (int position = sequence.position; position < sequence.position + sequence.rows; ++position) {
      const PageId page = table.words()[sequence.pages + position / kPageRows];
      table.set(plan.row_place(row++), RowPlace{position, page * kPageRows + position % kPageRows});
    }
}

void RowWriter::write(const StepFormat& format, StepTable& table) {
  std::optional<int> listed_pool;
  for (const auto& [key, plan] : format.attention) {
    const int pool = state_.pool_of(plan.shape().window);
    if (std::exchange(listed_pool, pool) != pool) list_pages(pool, table);
    plan.write(attending(), table);
    if (sight_ != Sight::kCausal) place_rows(plan, table);
  }
  format.write_rows(sequences_, table);
  if (format.live_rows < 0) return;
  int32_t rows = 0;
  for (size_t index = 0; index < owners_.size(); ++index) rows += sequences_[index].rows;
  table.set(format.live_rows, rows);
}

void RowWriter::vary(const StepFormat& format, StepTable& table, PatchedTables& patched) const {
  if (std::ranges::none_of(owners_, &StepSequence::unsettled)) return;
  std::vector<const StepSequence*> by_row;
  for (size_t index = 0; index < owners_.size(); ++index)
    by_row.insert(by_row.end(), sequences_[index].rows, owners_[index]);
  vary_positions(format, state_, by_row, table, patched);
}

}  // namespace vdcores
