#pragma once

#include <algorithm>

namespace vdcores {

/// How a sequence's drafts have fared. A draft is tried only if those before it were right.
class DraftRecord {
 public:
  /// The chance that the next draft is right: the method's guess, with its odds corrected by how its recent
  /// guesses came out.
  float chance(float guessed) {
    constexpr float kPrior = 0.5F;
    guessed_ = guessed;
    const float right = guessed * (hits_ + kPrior) / (expected_hits_ + kPrior);
    const float wrong = (1 - guessed) * (trials_ - hits_ + kPrior) / (trials_ - expected_hits_ + kPrior);
    return right / (right + wrong);
  }

  /// After each step in which the sequence drew. The record fades without drafts too, so that a sequence
  /// whose drafts failed gets one now and then.
  void add(int drafted, int accepted) {
    const float fade = drafted > 0 ? 0.95F : 0.99F;
    const auto tried = static_cast<float>(std::min(accepted + 1, drafted));
    trials_ = fade * trials_ + tried;
    hits_ = fade * hits_ + static_cast<float>(accepted);
    expected_hits_ = fade * expected_hits_ + tried * guessed_;
    drafted_ += drafted;
    accepted_ += accepted;
  }

  [[nodiscard]] int drafted() const { return drafted_; }
  [[nodiscard]] int accepted() const { return accepted_; }

 private:
  float guessed_ = 0;
  float trials_ = 0, hits_ = 0, expected_hits_ = 0;
  int drafted_ = 0, accepted_ = 0;
};

}  // namespace vdcores
