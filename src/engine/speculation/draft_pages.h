#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "engine/speculation/method.h"

namespace vdcores {

/// Knows which pages have a draft network's KV. Those that were written while it rested hold an earlier
/// owner's. It reads the text without them, as if the next page followed at once.
class DraftPages {
 public:
  explicit DraftPages(int pages) : filled_(pages, kPageTokens) {}

  /// Comes before the step's passes. Those of an unsettled step are gone through again once it is settled.
  void begin(const Step& step);
  /// Leaves out such pages, and the rows that would only go on with one. The pass then lasts for the step.
  void leave_out_gaps(DraftPass& pass, bool only_feeds);

 private:
  struct Shortened {
    StepSequence sequence;
    std::vector<PageId> pages;
  };

  void close_gaps(DraftPass::Part& part);

  std::vector<uint8_t> filled_;  // by page: its rows that have the KV, from the first on
  std::deque<Shortened> shortened_;
};

}  // namespace vdcores
