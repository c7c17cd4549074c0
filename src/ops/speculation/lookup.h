// Finds drafts in a sequence's own text: what followed the last time that it ended as it does now.
#pragma once

#include "ops/speculation/handlers.h"

namespace vdcores::speculation {

constexpr int kLongestMatch = 64, kMostLookedUp = 15;

/// One sequence's text. Its row of the stored texts has the beginning, the step table the recent tokens, and
/// the step's draws the end.
struct Text {
  // The stored part is read in tiles that overlap, so that one of them has each match and what follows it.
  static constexpr int kTileTokens = 4096, kFollowing = kMostLookedUp + 1,
                       kOverlap = kLongestMatch + kFollowing;

  int32_t row;
  int32_t stored;  // tokens in it
  int32_t sample;  // the sequence's first
  int32_t place;   // of its first draft among the carried indices

  VD_SHARED int tiles() const { return ceil_div(first_recent(), kTileTokens - kOverlap); }
  VD_SHARED static int tile_begin(int tile) { return tile * (kTileTokens - kOverlap); }
  /// The recent tokens overlap the stored ones in the same way.
  VD_SHARED int first_recent() const { return greater(0, stored - kOverlap); }
};

/// Takes the longest match of the text's end, and of those the latest. Without one, the drafts are token 0.
/// The recent tokens are stored for the next time.
struct LookUpDrafts {
  static constexpr auto kName = "look_up_drafts";
  struct Args {
    int shortest, longest;
  };
  struct Scratch {
    int32_t ending[kLongestMatch];  // backwards
  };

  /// `tiles` has a run for each, the last first.
  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Records<Text> record, Records<int32_t> recent,
                      Held<float> drawn, Stream<int32_t, Core> tiles, IndexSink texts, IndexSink carried,
                      IndexSink matched) {
    if (recent.size == 0) return;
    const Text text = record[0];
    const int size = recent.size + 1 + Drawn::accepted_at(drawn, text.sample);
    const auto at = [&](int index) {
      return index < recent.size ? recent[index] : Drawn::token_of(drawn, text.sample + index - recent.size);
    };
    Search search{core.template scratch<Scratch>()->ending, args.longest, args.shortest - 1};
    core.each(lesser(args.longest, size), [&](int index) { search.ending[index] = at(size - 1 - index); });
    core.sync();

    search.add(core, text.first_recent(), size, size - 1, at);
    for (int index = text.tiles() - 1; index >= 0; --index) {
      tiles.next_run();
      const int32_t* tokens = tiles.next().at(0, 0);
      const int first = Text::tile_begin(index), count = lesser(Text::kTileTokens, text.stored - first);
      search.add(core, first, count, count - Text::kFollowing, [&](int col) { return tokens[col]; });
    }
    core.each(recent.size,
              [&](int index) { texts.put(text.row, text.first_recent() + index, recent[index]); });

    const sampling::Ranked best =
        sampling::Ranked{static_cast<float>(search.length), -static_cast<float>(search.end)}.joined(core);
    if (best.token == 0 ? !core.leads() : search.end != static_cast<int>(-best.token)) return;
    matched.put(0, text.sample, search.end > 0 ? search.length : 0);
    carried.write([&](const Writer& writer) {
      VD_UNROLL
      for (int index = 0; index < kMostLookedUp; ++index)
        writer.put_one(0, text.place + index, search.drafts[index]);
    });
  }

 private:
  /// The best match that one thread has met. It goes backwards through the text, so a tie changes nothing.
  struct Search {
    int32_t* ending;
    int longest;
    int length;
    int end = 0;
    int32_t drafts[kMostLookedUp] = {};

    /// Tries the matches that end within the first `searched` of `count` tokens, which begin at `first`.
    template <class Core, class At>
    VD_DEVICE void add(Core& core, int first, int count, int searched, At at) {
      const int32_t last = ending[0];
      core.each(searched - (first > 0 ? kLongestMatch : 0), [&](int index) {
        const int after = searched - index;
        if (at(after - 1) != last || length == longest) return;
        int equal = 1;
        while (equal < lesser(after, longest) && at(after - 1 - equal) == ending[equal]) ++equal;
        if (equal <= length) return;
        length = equal, end = first + after;
        // A match that overlaps the text's end is a loop, which the drafts go on with.
        VD_UNROLL
        for (int draft = 0, from = after; draft < kMostLookedUp; ++draft) {
          drafts[draft] = at(from);
          from = from + 1 < count ? from + 1 : after;
        }
      });
    }
  };
};

}  // namespace vdcores::speculation
