// Finds where top-k and top-p cut a row, without sorting it. A token's key is its distance below the best
// score, in 24 bits, which is as fine as the subtraction in a softmax. Each round weighs the tokens by one
// more digit of their keys. Weights are integers, so their sums do not depend on who adds them, or when.
#pragma once

#include "ops/sampling/noise.h"
#include "ops/sampling/score.h"

namespace vdcores::sampling {

constexpr int kDigitBits = 8, kBins = 1 << kDigitBits;
constexpr int kRoundsPerSearch = 3;
constexpr int32_t kLastKey = (1 << kDigitBits * kRoundsPerSearch) - 1;

/// A weight is added as two halves, whose sums over this many tokens fit in a word each.
constexpr int kHalfBits = 16, kLongestSlice = 1 << kHalfBits;

/// What is known of a row's cut. Every slice of the row works out the same.
struct Cut {
  static constexpr int kWords = 8;

  float top;            // the best score
  float reach;          // tokens further below it are out
  float keys_per_unit;  // of distance
  int32_t last_kept;    // the highest key that the searches so far allow
  uint64_t wanted;      // the weight still to be found among the keys that begin with `digits`
  int32_t digits;

  /// Above `kLastKey` if the token is out of reach.
  VD_DEVICE int32_t key_of(float score) const {
    const float distance = top - score;
    return distance <= reach ? lesser(static_cast<int32_t>(distance * keys_per_unit), kLastKey)
                             : kLastKey + 1;
  }
};

/// What one slice hands to the next round.
struct Histogram {
  static constexpr int kWords = Cut::kWords + 2 * kBins;

  Cut cut;
  uint32_t low[kBins], high[kBins];
};
static_assert(sizeof(Histogram) == Histogram::kWords * sizeof(int32_t));

/// What a row does in one round. Top-k comes first, since top-p is a share of what it leaves.
struct Round {
  VD_DEVICE Round(const Options& options, int index)
      : is_idle(index >= options.searches() * kRoundsPerSearch),
        counts(index < kRoundsPerSearch && options.top_k > 0),
        digit(index % kRoundsPerSearch) {}

  bool is_idle;
  bool counts;  // every token weighs 1, rather than its probability
  int digit;
};

struct MergedBins {
  static constexpr int kGroup = 16;  // bins in a group, and groups

  uint64_t bins[kBins];
  uint64_t groups[kGroup];

  /// The first of `kGroup` weights at which their sum reaches `wanted`, from which those before it are taken.
  VD_DEVICE static int find(const uint64_t* weights, uint64_t& wanted) {
    int found = 0;
    uint64_t sum = 0, before = 0;
    VD_UNROLL
    for (int index = 0; index < kGroup - 1; ++index) {
      sum += weights[index];
      if (sum < wanted) found = index + 1, before = sum;
    }
    wanted -= before;
    return found;
  }
};

template <class Core>
VD_DEVICE Cut first_cut(Core& core, const Options& options, const Held<float>& extremes) {
  const auto* slices = reinterpret_cast<const Extremes*>(extremes.values());
  float top = kBanned, bottom = -kBanned;
  core.each(extremes.cols / Extremes::kWords, [&](int slice) {
    top = greater(top, slices[slice].top);
    bottom = lesser(bottom, slices[slice].bottom);
  });
  top = core.max(top);
  const float range = greater(top + core.max(-bottom), 0.F);
  const float reach = lesser(range, kNoiseReach * options.temperature);
  constexpr float kLeastReach = 1e-30F;
  return {top, reach, quotient(kLastKey, greater(reach, kLeastReach)), kLastKey, 0, 0};
}

/// Adds up the slices' histograms of round `index`, and so learns one more digit.
template <class Core>
VD_DEVICE Cut next_cut(Core& core, const Options& options, int index, const Held<int32_t>& histograms,
                       MergedBins& merged) {
  constexpr int kGroup = MergedBins::kGroup;
  const auto* slices = reinterpret_cast<const Histogram*>(histograms.values());
  const Round round(options, index);
  Cut cut = slices[0].cut;
  if (round.is_idle) return cut;

  core.each(kBins, [&](int bin) {
    uint64_t low = 0, high = 0;
    for (int slice = 0; slice < histograms.cols / Histogram::kWords; ++slice) {
      low += slices[slice].low[bin];
      high += slices[slice].high[bin];
    }
    merged.bins[bin] = low + (high << kHalfBits);
  });
  core.sync();
  core.each(kGroup, [&](int group) {
    uint64_t sum = 0;
    // Each group starts at another bin, and so in another bank of shared memory.
    for (int bin = 0; bin < kGroup; ++bin)
      sum += merged.bins[group * kGroup + ((group + bin) & (kGroup - 1))];
    merged.groups[group] = sum;
  });
  core.sync();

  if (round.digit == 0) {
    uint64_t total = 0;
    for (const uint64_t weight : merged.groups) total += weight;
    const double wanted = round.counts ? options.top_k : ceil(options.top_p * static_cast<double>(total));
    cut.wanted = lesser(static_cast<uint64_t>(wanted), total);
  }
  const int first_bin = kGroup * MergedBins::find(merged.groups, cut.wanted);
  cut.digits = cut.digits << kDigitBits | (first_bin + MergedBins::find(merged.bins + first_bin, cut.wanted));
  if (round.digit == kRoundsPerSearch - 1) cut.last_kept = cut.digits, cut.digits = 0;
  return cut;
}

/// The cut after `rounds` rounds: from the extremes if that is 0, else from the last round's histograms.
template <class Core>
VD_DEVICE Cut cut_after(Core& core, const Options& options, int rounds, const Held<float>& extremes,
                        const Held<int32_t>& histograms, MergedBins& merged) {
  return rounds == 0 ? first_cut(core, options, extremes)
                     : next_cut(core, options, rounds - 1, histograms, merged);
}

struct WeighTokens {
  static constexpr auto kName = "weigh_tokens";
  struct Args {
    int round;
  };
  struct Scratch {
    MergedBins merged;
    Histogram mine;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Records<Options> row, Held<float> extremes,
                      Held<int32_t> histograms, Stream<float, Core> scores, IndexSink histogram) {
    const Options options = row[0];
    Scratch& scratch = *core.template scratch<Scratch>();
    Histogram& mine = scratch.mine;
    const Cut cut = cut_after(core, options, args.round, extremes, histograms, scratch.merged);
    core.each(kBins, [&](int bin) { mine.low[bin] = mine.high[bin] = 0; });
    if (core.leads()) mine.cut = cut;
    core.sync();

    const Round round(options, args.round);
    const int shift = (kRoundsPerSearch - 1 - round.digit) * kDigitBits;
    const float coldness = options.coldness;
    while (!round.is_idle && scores.has_next()) {
      const Tile<float> tile = scores.next();
      each_four(core, tile.cols, [&](int col) {
        const Four<float> four = four_at(tile.at(0, col));
        VD_UNROLL
        for (const float score : four.of) {
          const int32_t key = cut.key_of(score);
          if (key > cut.last_kept || key >> shift >> kDigitBits != cut.digits) continue;
          const uint32_t weight = round.counts ? 1 : fixed_point(exponential((score - cut.top) * coldness));
          const int bin = key >> shift & (kBins - 1);
          core.add(&mine.low[bin], weight & ((1U << kHalfBits) - 1));
          if (weight >> kHalfBits != 0) core.add(&mine.high[bin], weight >> kHalfBits);
        }
      });
    }
    core.sync();
    histogram.write([&](const Writer& writer) {
      core.each(Histogram::kWords, [&](int word) {
        int32_t bits = 0;
        std::memcpy(&bits, reinterpret_cast<const int32_t*>(&mine) + word, sizeof bits);
        writer.put_one(0, word, bits);
      });
    });
  }

 private:
  VD_HANDLER uint32_t fixed_point(float share) { return static_cast<uint32_t>(rintf(share * 0x1p31F)); }
};

}  // namespace vdcores::sampling
