// Drafts what followed the last time that the sequence's own text ended as it does now.

#include <algorithm>

#include "base/require.h"
#include "engine/speculation/methods.h"
#include "ops/speculation/lookup.h"

namespace vdcores {
namespace {

class Ngram final : public DraftMethod {
 public:
  Ngram(int most_drafts, MatchLengths lengths)
      : DraftMethod({.most_drafts = most_drafts, .needs_preparing = true, .lookup = lengths}) {}

  // In prose and code, a match of two goes on less than half the time, and one of four mostly does.
  [[nodiscard]] float chance(int matched) const override {
    constexpr float kHighest = 0.95F, kSquareAtHalf = 8;
    const auto square = static_cast<float>(matched * matched);
    return kHighest * square / (square + kSquareAtHalf);
  }
};

}  // namespace

std::shared_ptr<DraftMethod> open_ngram(const MethodSetting& setting) {
  constexpr int kUsualDrafts = 7, kUsualShortest = 2, kUsualLongest = 16,
                kLongest = speculation::kLongestMatch;
  const int least = setting.config.prompt_lookup_min, most = setting.config.prompt_lookup_max;
  const int longest = most != 0 ? most : std::max(least, kUsualLongest);
  const int shortest = least != 0 ? least : std::min(longest, kUsualShortest);
  require(
      1 <= shortest && shortest <= longest && longest <= kLongest,
      "speculative_config: prompt_lookup_min and prompt_lookup_max must be from 1 to {} and in that order, "
      "not {} and {}",
      kLongest, shortest, longest);
  return std::make_shared<Ngram>(setting.drafts_or(kUsualDrafts), MatchLengths{shortest, longest});
}

}  // namespace vdcores
