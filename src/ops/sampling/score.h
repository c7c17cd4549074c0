// Turns logits into scores: bias, then penalties, then the mask.
#pragma once

#include "ops/sampling/records.h"

namespace vdcores::sampling {

/// The highest score of a slice, and the lowest that comes from a finite logit.
struct Extremes {
  static constexpr int kWords = 4;  // a whole unit, so that it can be polled

  float top, bottom;
  float unused[2];
};

/// A word of the step table that is a token, or else `~place` for one among the carried indices.
VD_DEVICE int token_at(int32_t word, const int32_t* carried) { return word < 0 ? carried[~word] : word; }

/// The device learns a token before the host does, so it keeps the usage counts itself. The token that a
/// slot drew last is counted here, by the thread that has its count at hand.
///
/// Where it `Verifies`, several rows read a slot's counts, so they stay as they are. Unless they are new, the
/// entries after a row's biases are then the tokens that they lack, and `last_drawn` is the carried indices.
template <bool Verifies>
struct Scoring {
  static constexpr auto kName = Verifies ? "score_draft_rows" : "score_tokens";
  struct Args {
    int first_token;
    int drawable;  // tokens below this may be chosen
  };
  struct Scratch {
    alignas(kUnitBytes) int32_t biases[kChunkTokens];
    alignas(kUnitBytes) int32_t usages[kChunkTokens];
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Records<Options> row, Records<Entry> entries,
                      Records<uint32_t> mask, Held<int32_t> last_drawn, Stream<float, Core> logits,
                      Stream<int32_t, Core> usages, Sink scores, IndexSink new_usages, Sink extremes) {
    const Options options = row[0];
    Scratch& scratch = *core.template scratch<Scratch>();
    const bool is_penalized = options.penalized != 0 || (Verifies && entries.size > options.biases);
    const bool has_usages = is_penalized && options.is_new == 0;
    const int uncounted = has_usages && !Verifies ? last_drawn(0, options.slot) : -1;
    if (has_usages) usages.next_run();

    float top = kBanned, bottom = -kBanned;
    while (logits.has_next()) {
      const Tile<float> tile = logits.next();
      const int first = args.first_token + tile.first_col;
      if (options.biases > 0) spread(core, entries.data, options.biases, first, scratch.biases);
      if (options.is_new != 0)
        spread(core, entries.data + options.biases, entries.size - options.biases, first, scratch.usages);
      if (Verifies && has_usages)
        count(core, {entries.data + options.biases, entries.size - options.biases}, last_drawn.values(),
              first, scratch.usages);
      const int32_t* used = has_usages ? usages.next().at(0, 0) : scratch.usages;

      each_four(core, tile.cols, [&](int col) {
        const int token = first + col;
        const uint32_t allowed = mask.size > 0 ? mask[token >> 5] >> (token & 31) : ~0U;
        Four<float> score = four_at(tile.at(0, col));
        if (options.biases > 0) add_biases(score, four_at(scratch.biases + col));
        if (is_penalized) {
          Four<int32_t> before = four_at(used + col);
          if (Verifies && has_usages) add_usages(before, four_at(scratch.usages + col));
          VD_UNROLL
          for (int i = 0; i < 4; ++i) {
            const int32_t usage = before.of[i] + (token + i == uncounted ? Usage::kInReply : 0);
            if (options.is_new != 0 || token + i == uncounted)
              new_usages.put(options.slot, tile.first_col + col + i, usage);
            if (usage != 0) score.of[i] = penalized(score.of[i], usage, options);
          }
        }
        VD_UNROLL
        for (int i = 0; i < 4; ++i) {
          const bool is_allowed = options.forced != 0 ? token + i == options.forced - 1
                                                      : (allowed >> i & 1) != 0 && token + i < args.drawable;
          score.of[i] = is_allowed ? bounded(score.of[i]) : kBanned;
          top = greater(top, score.of[i]);
          bottom = lesser(bottom, score.of[i] > kVeryNegative ? score.of[i] : -kBanned);
        }
        scores.write([&](const Writer& writer) {
          writer.put_pair(0, tile.first_col + col, {score.of[0], score.of[1]});
          writer.put_pair(0, tile.first_col + col + 2, {score.of[2], score.of[3]});
        });
      });
    }
    const Pair all{core.max(top), -core.max(-bottom)};
    extremes.fill(core, [&](int /*row*/, int /*col*/) { return all; });
  }

 private:
  /// Lays out the values of the chunk that begins at token `first`, with zeros between them.
  template <class Core>
  VD_HANDLER void spread(Core& core, const Entry* entries, int count, int first, int32_t* values) {
    core.sync();
    core.each(kChunkTokens, [&](int col) { values[col] = 0; });
    core.sync();
    core.each(count, [&](int index) {
      const int col = entries[index].token - first;
      if (col >= 0 && col < kChunkTokens) values[col] = entries[index].value;
    });
    core.sync();
  }

  /// The same for how often each token is among a few.
  template <class Core>
  VD_HANDLER void count(Core& core, Records<Entry> tokens, const int32_t* carried, int first,
                        int32_t* usages) {
    spread(core, nullptr, 0, first, usages);
    if (core.leads())
      for (const Entry& entry : tokens)
        if (const int col = token_at(entry.token, carried) - first; col >= 0 && col < kChunkTokens)
          usages[col] += Usage::kInReply;
    core.sync();
  }

  VD_HANDLER void add_usages(Four<int32_t>& usages, const Four<int32_t>& more) {
    VD_UNROLL
    for (int i = 0; i < 4; ++i) usages.of[i] += more.of[i];
  }

  VD_HANDLER void add_biases(Four<float>& scores, const Four<int32_t>& biases) {
    VD_UNROLL
    for (int i = 0; i < 4; ++i) scores.of[i] += bit_cast<float>(biases.of[i]);
  }

  VD_HANDLER float penalized(float score, int32_t usage, const Options& options) {
    const int in_reply = usage / Usage::kInReply;
    score = score > 0 ? quotient(score, options.repetition) : score * options.repetition;
    return in_reply > 0 ? score - options.frequency * static_cast<float>(in_reply) - options.presence : score;
  }
};

using ScoreTokens = Scoring<false>;
using ScoreDraftRows = Scoring<true>;

}  // namespace vdcores::sampling
