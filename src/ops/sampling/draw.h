// Draws among the tokens that the cut leaves, and ranks the model's own logits on the way.
#pragma once

#include "ops/sampling/search.h"

namespace vdcores::sampling {

/// Merges `count` candidates into the sorted `highest[0, size)`, in scratch. Each turn takes the best that
/// is left, until one is too low to enter; after a row's first chunks, that is nearly always the first.
template <class Core, class CandidateAt>
VD_DEVICE void rank(Core& core, Ranked* highest, int size, int count, CandidateAt candidate_at) {
  Ranked taken{-kBanned, 0};
  VD_NO_UNROLL
  for (int turn = 0; turn < size; ++turn) {
    const Ranked lowest = highest[size - 1];
    Ranked best;
    core.each(count, [&](int index) {
      const Ranked candidate = candidate_at(index);
      if (taken.beats(candidate) && candidate.beats(best)) best = candidate;
    });
    taken = best.joined(core);
    if (!taken.beats(lowest)) return;
    if (core.leads()) {
      int place = size - 1;
      for (; place > 0 && taken.beats(highest[place - 1]); --place) highest[place] = highest[place - 1];
      highest[place] = taken;
    }
    core.sync();
  }
}

/// One thread's part of an `Outcome`.
struct Leader {
  Ranked drawn;
  float logit = 0;
  float kept = 0;

  /// Joins all threads' parts with the ranking that is in `outcome` already, and writes the whole.
  template <class Core>
  VD_DEVICE void finish(Core& core, Outcome& outcome, const Sink& sink) const {
    const Ranked winner = drawn.joined(core);
    const float winners_logit = core.max(drawn.beats(winner) || winner.beats(drawn) ? kBanned : logit);
    const float all_kept = core.sum(kept);
    if (core.leads()) outcome.drawn = winner, outcome.logit = winners_logit, outcome.kept = all_kept;
    core.sync();
    const auto* words = reinterpret_cast<const float*>(&outcome);
    sink.fill(core, [&](int /*row*/, int col) { return Pair{words[col], words[col + 1]}; });
  }
};

template <class Core>
VD_DEVICE void clear_ranking(Core& core, Outcome& outcome) {
  core.each(kMostRanked, [&](int place) { outcome.highest[place] = {}; });
  core.sync();
}

struct DrawInSlice {
  static constexpr auto kName = "draw_in_slice";
  struct Args {
    int first_token;
    int drawable;
    int rounds;  // that came before
  };
  struct Scratch {
    MergedBins merged;
    Outcome outcome;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Records<Options> row, Held<float> extremes,
                      Held<int32_t> histograms, Stream<float, Core> scores, Stream<float, Core> logits,
                      Sink outcome) {
    const Options options = row[0];
    Scratch& scratch = *core.template scratch<Scratch>();
    const Cut cut = cut_after(core, options, args.rounds, extremes, histograms, scratch.merged);
    clear_ranking(core, scratch.outcome);

    Leader leader;
    while (scores.has_next()) {
      const Tile<float> tile = scores.next(), raw = logits.next();
      const int first = args.first_token + tile.first_col;
      each_four(core, tile.cols, [&](int col) {
        const Four<float> four = four_at(tile.at(0, col));
        VD_UNROLL
        for (int i = 0; i < 4; ++i) {
          const float lag = (cut.top - four.of[i]) * options.coldness;
          if (cut.key_of(four.of[i]) > cut.last_kept || lag > options.min_p_reach) continue;
          ++leader.kept;
          const float u = uniform(options.noise[0], options.noise[1], first + col + i);
          if (gumbel_bound(u) - lag < leader.drawn.value) continue;
          const Ranked rival{options.temperature > 0 ? gumbel(u) - lag : 0,
                             static_cast<float>(first + col + i)};
          if (rival.beats(leader.drawn)) leader.drawn = rival, leader.logit = bounded(raw(0, col + i));
        }
      });
      const int drawable = lesser(raw.cols, args.drawable - first);
      // A forced token has the only score, so the top score is its logit.
      if (options.forced != 0)
        core.each(drawable, [&](int col) { leader.kept += bounded(raw(0, col)) > cut.top ? 1.F : 0.F; });
      rank(core, scratch.outcome.highest, options.ranked, drawable,
           [&](int col) { return Ranked{bounded(raw(0, col)), static_cast<float>(first + col)}; });
    }
    leader.finish(core, scratch.outcome, outcome);
  }
};

struct JoinDraws {
  static constexpr auto kName = "join_draws";
  struct Args {};
  using Scratch = Outcome;

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& /*args*/, Records<Options> row, Held<float> outcomes,
                      IndexSink token, IndexSink last_drawn, Sink outcome) {
    const Options options = row[0];
    Outcome& joined = *core.template scratch<Scratch>();
    const auto* slices = reinterpret_cast<const Outcome*>(outcomes.values());
    const int count = outcomes.cols / Outcome::kWords;
    clear_ranking(core, joined);
    rank(core, joined.highest, options.ranked, count * kMostRanked,
         [&](int index) { return slices[index / kMostRanked].highest[index % kMostRanked]; });

    Leader leader;
    core.each(count, [&](int index) {
      const Outcome& slice = slices[index];
      leader.kept += slice.kept;
      if (slice.drawn.beats(leader.drawn)) leader.drawn = slice.drawn, leader.logit = slice.logit;
    });
    leader.finish(core, joined, outcome);
    if (!core.leads()) return;
    token.put(0, 0, static_cast<int32_t>(joined.drawn.token));
    if (options.penalized != 0) last_drawn.put(0, options.slot, static_cast<int32_t>(joined.drawn.token));
  }
};

}  // namespace vdcores::sampling
