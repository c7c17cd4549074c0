// What the host and the sampling handlers tell each other.
#pragma once

#include "isa/ports.h"

namespace vdcores::sampling {

/// Rows are streamed in chunks of this many tokens.
constexpr int kChunkTokens = 2048;
constexpr int kMostRanked = 20;

/// The score of a token that may not be drawn. It is below that of any logit, even NaN.
constexpr float kBanned = 2 * kVeryNegative;

/// One row's options. With all zeros, the highest logit is chosen.
struct Options {
  float temperature;
  float coldness;     // 1 / temperature
  int32_t top_k;      // 0: no limit
  float top_p;        // 0: no limit
  float min_p_reach;  // -log(min_p), or infinity
  uint32_t noise[2];  // the key of the random numbers
  int32_t ranked;     // how many of the highest logits are reported
  int32_t biases;     // so many of the row's entries are biases, and the rest are `Usage`s
  int32_t penalized;  // the rest matters only if this is set
  int32_t slot;       // the row of the usage counts
  int32_t is_new;     // they are rebuilt from the entries
  float repetition, presence, frequency;
  int32_t forced;  // if not 0, token `forced - 1` is taken, and `Outcome::kept` is its rank

  /// Top-k and top-p each take a search.
  VD_SHARED int searches() const { return (top_k > 0 ? 1 : 0) + (top_p > 0 ? 1 : 0); }
};

/// How a sequence has used a token: `kInPrompt`, plus `kInReply` for each time that it was drawn.
struct Usage {
  static constexpr int32_t kInPrompt = 1, kInReply = 2;
};

/// A token with the bits of its bias, or with its `Usage`.
struct Entry {
  int32_t token;
  int32_t value;
};

/// Token ids are below 2^24, so a float holds them exactly.
struct Ranked {
  float value = kBanned;
  float token = 0;

  /// Ties go to the lowest token.
  VD_DEVICE bool beats(Ranked other) const {
    return value > other.value || (value == other.value && token < other.token);
  }

  /// The best of all threads.
  template <class Core>
  VD_DEVICE Ranked joined(Core& core) const {
    const float best = core.max(value);
    return {best, -core.max(value == best ? -token : kBanned)};
  }
};

/// The outcome for a row, or for a slice of one.
struct Outcome {
  static constexpr int kWords = 4 + 2 * kMostRanked;

  Ranked drawn;  // by its score with noise
  float logit;   // the model's own, of that token
  float kept;    // how many tokens could have been drawn, or a forced token's rank
  Ranked highest[kMostRanked];
};
static_assert(sizeof(Outcome) == Outcome::kWords * sizeof(float));

/// Neighbouring tokens, which one thread takes together so that their latencies overlap.
template <class T>
struct alignas(kUnitBytes) Four {
  static constexpr int kSize = 4;
  T of[kSize];
};

template <class T>
VD_DEVICE Four<T> four_at(const T* values) {
  return *reinterpret_cast<const Four<T>*>(values);
}

/// Calls `f(col)` for every fourth of `cols` columns.
template <class Core, class F>
VD_DEVICE void each_four(Core& core, int cols, F f) {
  core.each(ceil_div(cols, 4), [&](int index) { f(4 * index); });
}

/// NaN counts as minus infinity, and infinities as numbers whose differences are finite.
VD_DEVICE float bounded(float logit) {
  return logit > kVeryNegative ? lesser(logit, -kVeryNegative) : kVeryNegative;
}

}  // namespace vdcores::sampling
