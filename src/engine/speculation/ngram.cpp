// Drafts what followed the last time that the sequence's own text ended as it does now.

#include <algorithm>

#include "base/require.h"
#include "engine/sequence.h"
#include "engine/speculation/methods.h"

namespace vdcores {
namespace {

/// The places of a text, chained by a hash of the few tokens before each.
class TextIndex {
 public:
  struct Match {
    int length = 0;
    int end = 0;
  };

  /// The longest match of the text's end, and of those the latest. The text only grows while `id` stays.
  Match find(RequestId id, std::span<const Token> text, int shortest, int longest) {
    constexpr int kMostTried = 32;
    if (std::exchange(id_, id) != id) {
      latest_.assign(size_t{1} << kHashBits, 0);
      earlier_.assign(1, 0);
    }
    const int size = static_cast<int>(text.size());
    for (int end = static_cast<int>(earlier_.size()); end <= size; ++end)
      earlier_.push_back(end < shortest ? 0
                                        : std::exchange(latest_[hash(text.first(end).last(shortest))], end));

    Match best;
    for (int end = earlier_[size], tried = 0; end > 0 && tried < kMostTried && best.length < longest;
         end = earlier_[end], ++tried) {
      int length = 0;
      while (length < std::min(end, longest) && text[end - 1 - length] == text[size - 1 - length]) ++length;
      if (length >= shortest && length > best.length) best = {length, end};
    }
    return best;
  }

 private:
  static constexpr int kHashBits = 14;

  static uint32_t hash(std::span<const Token> tokens) {
    uint32_t bits = 0;
    for (const Token token : tokens) bits = (bits + static_cast<uint32_t>(token) + 1) * 0x9E3779B1U;
    return bits >> (32 - kHashBits);
  }

  RequestId id_ = 0;
  std::vector<int> latest_;   // by hash; 0 for none
  std::vector<int> earlier_;  // by place: the one before it with the same hash
};

class Ngram final : public DraftMethod {
 public:
  Ngram(int most_drafts, int shortest, int longest)
      : DraftMethod({.most_drafts = most_drafts}), shortest_(shortest), longest_(longest) {}

  float guess(const Sequence& sequence, int most, std::vector<Token>& drafts) override {
    constexpr float kLengthOfEvenOdds = 3;
    const auto [length, end] =
        indices_[sequence.slot].find(sequence.id, sequence.tokens, shortest_, longest_);
    // A match that overlaps the end is a loop, which the drafts go on with.
    for (int index = 0; length > 0 && index < most; ++index)
      drafts.push_back(sequence.tokens[end + index % (sequence.length() - end)]);
    return static_cast<float>(length) / (static_cast<float>(length) + kLengthOfEvenOdds);
  }

 private:
  int shortest_, longest_;
  std::vector<TextIndex> indices_{kMaxNumSeqs};  // by slot
};

}  // namespace

std::shared_ptr<DraftMethod> open_ngram(const MethodSetting& setting) {
  constexpr int kUsualDrafts = 7, kUsualShortest = 2, kUsualLongest = 16, kLongest = 64;
  const int least = setting.config.prompt_lookup_min, most = setting.config.prompt_lookup_max;
  const int longest = most != 0 ? most : std::max(least, kUsualLongest);
  const int shortest = least != 0 ? least : std::min(longest, kUsualShortest);
  require(
      1 <= shortest && shortest <= longest && longest <= kLongest,
      "speculative_config: prompt_lookup_min and prompt_lookup_max must be from 1 to {} and in that order, "
      "not {} and {}",
      kLongest, shortest, longest);
  return std::make_shared<Ngram>(setting.drafts_or(kUsualDrafts), shortest, longest);
}

}  // namespace vdcores
