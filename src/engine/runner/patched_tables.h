#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "engine/runner.h"
#include "graph/step_table.h"
#include "ops/speculation/handlers.h"

namespace vdcores {

/// The tables of a step that is queued before the drafts of the one before it have been accepted. They are
/// written as if none were, and the device then patches the words that depend on that.
class PatchedTables {
 public:
  void clear() { words_.clear(), patches_.clear(), choices_.clear(), added_patches_ = 0; }

  /// A word of the table that is added next is `value(n)` if n of the sequence's unsettled drafts are
  /// accepted.
  template <class Value>
  void vary(int word, const StepSequence& sequence, Value value) {
    if (sequence.unsettled == 0) return;
    const auto first = static_cast<int32_t>(choices_.size());
    for (int accepted = 0; accepted <= sequence.unsettled; ++accepted)
      choices_.push_back(static_cast<int32_t>(value(accepted)));
    if (std::count(choices_.begin() + first, choices_.end(), choices_[first]) > sequence.unsettled) {
      choices_.resize(first);
    } else {
      patches_.push_back({static_cast<int32_t>(words_.size()) + word, sequence.previous_sample, first});
    }
  }

  /// Returns where the table begins among `words`, or `kNone` if it has no word that varies.
  int add(const StepTable& table) {
    if (std::exchange(added_patches_, patches_.size()) == patches_.size()) return kNone;
    words_.insert(words_.end(), table.words().begin(), table.words().end());
    return static_cast<int>(words_.size() - table.words().size());
  }

  [[nodiscard]] std::span<const int32_t> words() const { return words_; }
  [[nodiscard]] std::span<const speculation::Patch> patches() const { return patches_; }
  [[nodiscard]] std::span<const int32_t> choices() const { return choices_; }

 private:
  std::vector<int32_t> words_, choices_;
  std::vector<speculation::Patch> patches_;
  size_t added_patches_ = 0;
};

}  // namespace vdcores
