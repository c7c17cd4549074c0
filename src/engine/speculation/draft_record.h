#pragma once

#include <algorithm>

namespace vdcores {

/// How a sequence's drafts have fared. A draft is tried only if those before it were right.
class DraftRecord {
 public:
  /// The chance that a draft is right: the method's guess, with its odds corrected by how its recent guesses
  /// came out.
  [[nodiscard]] float chance(float guessed) const {
    constexpr float kPrior = 0.5F;
    const float right = guessed * (hits_ + kPrior) / (expected_hits_ + kPrior);
    const float wrong = (1 - guessed) * (trials_ - hits_ + kPrior) / (trials_ - expected_hits_ + kPrior);
    return right / (right + wrong);
  }

  /// After each step in which the sequence drew. The record fades without drafts too, so that a sequence
  /// whose drafts failed gets one now and then. Drafts that had no chance teach nothing.
  void add(int drafted, int accepted, float guessed) {
    const float fade = drafted > 0 ? 0.95F : 0.99F;
    const auto tried = static_cast<float>(guessed > 0 ? std::min(accepted + 1, drafted) : 0);
    trials_ = fade * trials_ + tried;
    hits_ = fade * hits_ + std::min(tried, static_cast<float>(accepted));
    expected_hits_ = fade * expected_hits_ + tried * guessed;
    drafted_ += drafted;
    accepted_ += accepted;
  }

  /// After each lookup in its text.
  void add_match(int length) {
    matched_ = length;
    lookups_in_vain_ = length > 0 ? 0 : lookups_in_vain_ + 1;
  }

  [[nodiscard]] int drafted() const { return drafted_; }
  [[nodiscard]] int accepted() const { return accepted_; }
  [[nodiscard]] int matched() const { return matched_; }
  [[nodiscard]] int lookups_in_vain() const { return lookups_in_vain_; }

 private:
  float trials_ = 0, hits_ = 0, expected_hits_ = 0;
  int drafted_ = 0, accepted_ = 0;
  int matched_ = 0, lookups_in_vain_ = 0;
};

}  // namespace vdcores
