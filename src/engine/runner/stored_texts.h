#pragma once

#include <vector>

#include "engine/runner.h"
#include "graph/step_table.h"

namespace vdcores {

/// Knows what the device has of each sequence's text, in which it looks drafts up. Only few sequences get
/// drafts at once, so they take turns at the rows of one tensor, and each lookup brings the tokens that its
/// row lacks.
class StoredTexts {
 public:
  StoredTexts(int rows, int most_tokens);

  [[nodiscard]] const Layout& layout() const { return layout_; }

  /// For every step, since a slot may have passed to another sequence.
  void forget_ended(const Step& step);
  /// Writes a `LookupRow` for each sequence of a settled step.
  void write(const Step& step, StepTable& table);

 private:
  struct Row {
    int slot = kNone;
    int tokens = 0;
  };

  Row& row_for(const StepSequence& sequence, const Step& step);

  Layout layout_;
  std::vector<Row> rows_;
};

}  // namespace vdcores
