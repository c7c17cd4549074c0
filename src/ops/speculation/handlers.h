// The two ends of a round of speculation: choosing a draft network's tokens, and acting on the model's draws.
#pragma once

#include "isa/ports.h"
#include "ops/sampling/noise.h"
#include "ops/sampling/score.h"

namespace vdcores::speculation {

/// How one row of a draft network's logits becomes a token. With all zeros, it becomes none.
struct DraftChoice {
  int32_t place;      // 0, or the token goes to element `~place` of the carried indices
  float coldness;     // 1 / temperature; 0 is greedy
  uint32_t noise[2];  // the key that the model's own draw of this token will have
};

/// Finds the best token of a slice. A draft is accepted only if it equals the model's draw, so it takes the
/// same noise. `ids` has the token of each column, unless that is the column itself.
struct SearchDraftLogits {
  static constexpr auto kName = "search_draft_logits";
  static constexpr int kWords = 4;  // of the result: a whole unit, so that it can be polled
  struct Args {
    int first_col;
    int drawable;  // tokens below this may be chosen
    bool has_ids;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Records<DraftChoice> row, Stream<float, Core> logits,
                      Stream<float, Core> ids, Sink best) {
    const DraftChoice choice = row[0];
    sampling::Ranked mine;
    while (choice.place != 0 && logits.has_next()) {
      const Tile<float> tile = logits.next(), tokens = args.has_ids ? ids.next() : tile;
      core.each(tile.cols, [&](int col) {
        const int token =
            args.has_ids ? static_cast<int>(tokens(0, col)) : args.first_col + tile.first_col + col;
        float score = sampling::bounded(tile(0, col));
        if (choice.coldness > 0)
          score = score * choice.coldness +
                  sampling::gumbel(sampling::uniform(choice.noise[0], choice.noise[1], token));
        const sampling::Ranked rival{score, static_cast<float>(token)};
        if (token < args.drawable && rival.beats(mine)) mine = rival;
      });
    }
    const sampling::Ranked all = mine.joined(core);
    best.fill(core, [&](int /*row*/, int /*col*/) { return Pair{all.value, all.token}; });
  }
};

struct ChooseDraft {
  static constexpr auto kName = "choose_draft";
  struct Args {};

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& /*args*/, Records<DraftChoice> row, Held<float> slices,
                      IndexSink carried) {
    constexpr int kWords = SearchDraftLogits::kWords;
    core.each_team(row[0].place != 0 ? 1 : 0, [&](auto& team, int /*item*/) {
      sampling::Ranked mine;
      team.each(slices.cols / kWords, [&](int slice) {
        const sampling::Ranked rival{slices(0, slice * kWords), slices(0, slice * kWords + 1)};
        if (rival.beats(mine)) mine = rival;
      });
      const sampling::Ranked all = mine.joined(team);
      if (team.leads()) carried.put(0, ~row[0].place, static_cast<int32_t>(all.token));
    });
  }
};

/// What a sample of a step came to. Floats, so that it can be polled.
struct Drawn {
  float token;
  float accepted;  // how many drafts are right, from the one after the sample's row on

  VD_DEVICE static int token_of(const Held<float>& drawn, int sample) {
    return static_cast<int>(drawn(0, sample * kWordsOf<Drawn>));
  }
  VD_DEVICE static int accepted_at(const Held<float>& drawn, int sample) {
    return static_cast<int>(drawn(0, sample * kWordsOf<Drawn> + 1));
  }
};

/// `drafts` has for each row the draft that its draw should equal, as `~place`, or 0 for none. `carried`
/// begins with the draws.
struct AcceptDrafts {
  static constexpr auto kName = "accept_drafts";
  struct Args {};

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& /*args*/, Records<int32_t> drafts, Held<int32_t> carried,
                      Sink drawn, IndexSink accepted) {
    drawn.fill(core, [&](int /*row*/, int col) {
      const int sample = col / kWordsOf<Drawn>;
      int row = sample;
      while (row < drafts.size && drafts[row] != 0 && carried(0, ~drafts[row]) == carried(0, row)) ++row;
      if (sample < drafts.size) accepted.put(0, sample, row - sample);
      return Pair{static_cast<float>(carried(0, sample)), static_cast<float>(row - sample)};
    });
  }
};

/// A word in the tables of the next step that depends on how many of a sequence's drafts are accepted.
struct Patch {
  int32_t word;
  int32_t sample;   // the sequence's first
  int32_t choices;  // where its values begin, by that count
};

struct PatchTables {
  static constexpr auto kName = "patch_tables";
  struct Args {
    int part, parts;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Records<Patch> patches, Records<int32_t> choices,
                      Held<float> drawn, IndexSink tables) {
    const int most = ceil_div(patches.size, args.parts), first = args.part * most;
    core.each(lesser(most, patches.size - first), [&](int index) {
      const Patch patch = patches[first + index];
      tables.put(0, patch.word, choices[patch.choices + Drawn::accepted_at(drawn, patch.sample)]);
    });
  }
};

/// A sequence whose draws have left the penalties' counts as they were.
struct Uncounted {
  Run usages;      // its slot's row of the counts
  int32_t sample;  // its first
  int32_t token;   // of that sample's row
};

/// Leaves a slice of the penalties' counts as plain steps would have: with the tokens of the rows that stand,
/// and without the one that the last of them drew.
struct CountAccepted {
  static constexpr auto kName = "count_accepted";
  struct Args {
    int first_token;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Records<Uncounted> sequences, Held<float> drawn,
                      Stream<int32_t, Core> usages, IndexSink new_usages, IndexSink last_drawn) {
    for (const Uncounted sequence : sequences) {
      const int slot = sequence.usages.first, rows = 1 + Drawn::accepted_at(drawn, sequence.sample);
      const auto token_of = [&](int row) {
        return row == 0 ? sequence.token : Drawn::token_of(drawn, sequence.sample + row - 1);
      };
      usages.next_run();
      while (usages.has_next()) {
        const Tile<int32_t> tile = usages.next();
        core.each(rows, [&](int row) {
          const int token = token_of(row), col = token - args.first_token - tile.first_col;
          if (col < 0 || col >= tile.cols) return;
          int uses = 0;
          for (int other = 0; other < rows; ++other) {
            if (token_of(other) != token) continue;
            if (other < row) return;  // the first of equal tokens counts them all
            uses += sampling::Usage::kInReply;
          }
          new_usages.put(slot, tile.first_col + col, tile(0, col) + uses);
        });
      }
      if (args.first_token == 0 && core.leads()) last_drawn.put(0, slot, token_of(rows));
    }
  }
};

}  // namespace vdcores::speculation
