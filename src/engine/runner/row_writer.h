#pragma once

#include <span>
#include <vector>

#include "compiler/graph/step_format.h"
#include "engine/runner/patched_tables.h"
#include "engine/speculation/method.h"

namespace vdcores {

/// Tells attention, and the other operators that follow sequences, where the rows of a run lie.
class RowWriter {
 public:
  RowWriter(const StateCounts& state, size_t sequences, Sight sight = Sight::kCausal);

  /// The next rows are at these positions of `owner`, which has pages for them. The next step may take
  /// back the last `drafts` of them.
  void add(const StepSequence& owner, int position, int rows, int drafts = 0);
  /// For `AttentionMode::kDecode`.
  void pad_to(int rows) { sequences_.resize(rows, {.rows = 1}); }

  /// Each row then attends as a sequence of its own. As a prompt, a draft would leave a long context to a few
  /// warps. Padding attends too, up to `padded_rows`.
  void attend_one_by_one(int padded_rows = 0) { one_by_one_ = true, padded_rows_ = padded_rows; }

  /// The same rows, as attention takes them.
  std::span<const AttentionSequence> attending();
  void write(const StepFormat& format, StepTable& table);
  /// After that. Has the rows of unsettled sequences move on.
  void vary(const StepFormat& format, StepTable& table, PatchedTables& patched) const;

 private:
  void list_pages(int pool, StepTable& table);
  void place_rows(const AttentionPlan& plan, StepTable& table) const;

  const StateCounts& state_;
  Sight sight_;
  std::vector<AttentionSequence> sequences_;
  std::vector<const StepSequence*> owners_;  // of all but padding
  bool one_by_one_ = false;
  int padded_rows_ = 0, padding_pages_ = 0;
  std::vector<AttentionSequence> attending_;
};

}  // namespace vdcores
