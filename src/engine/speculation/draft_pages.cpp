#include "engine/speculation/draft_pages.h"

#include <algorithm>

namespace vdcores {

void DraftPages::begin(const Step& step) {
  shortened_.clear();
  for (const StepSequence& sequence : step.sequences)
    for (int page = sequence.position / kPageTokens; page < std::ssize(sequence.pages); ++page) {
      uint8_t& filled = filled_.at(sequence.pages[page]);
      const int standing = sequence.position + sequence.unsettled - page * kPageTokens;
      filled = static_cast<uint8_t>(std::clamp<int>(standing, 0, filled));
    }
}

void DraftPages::leave_out_gaps(DraftPass& pass, bool only_feeds) {
  for (DraftPass::Part& part : pass.parts) {
    const auto filled_at = [&](int position) -> uint8_t& {
      return filled_.at(part.sequence->pages[position / kPageTokens]);
    };
    if (const int row = part.position % kPageTokens; only_feeds && filled_at(part.position) < row) {
      const int dropped = std::min(kPageTokens - row, static_cast<int>(part.rows.size()));
      part.rows.erase(part.rows.begin(), part.rows.begin() + dropped);
      part.position += dropped;
    }
    for (int position = part.position; position < part.position + std::ssize(part.rows); ++position)
      if (uint8_t& filled = filled_at(position); filled == position % kPageTokens) ++filled;
    close_gaps(part);
  }
  std::erase_if(pass.parts, [](const DraftPass::Part& part) { return part.rows.empty(); });
}

void DraftPages::close_gaps(DraftPass::Part& part) {
  const auto is_gap = [&](PageId page) { return filled_.at(page) < kPageTokens; };
  const std::span<const PageId> pages = part.sequence->pages,
                                before = pages.first(part.position / kPageTokens);
  if (std::ranges::none_of(before, is_gap)) return;
  auto& [sequence, kept] = shortened_.emplace_back(Shortened{*part.sequence});
  std::ranges::remove_copy_if(before, std::back_inserter(kept), is_gap);
  part.position -= static_cast<int>(before.size() - kept.size()) * kPageTokens;
  std::ranges::copy(pages.subspan(before.size()), std::back_inserter(kept));
  sequence.pages = kept;
  part.sequence = &sequence;
}

}  // namespace vdcores
