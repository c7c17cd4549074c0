// Looking drafts up in a sequence's text, on every back end.
#include <gmock/gmock.h>

#include <random>

#include "engine/runner/stored_texts.h"
#include "engine/speculation/method.h"
#include "ops/speculation/speculation.h"
#include "support/devices.h"
#include "support/rig.h"

namespace vdcores::testing {
namespace {

using speculation::Text;
using ::testing::ElementsAre;

class Lookup : public DeviceTest {
 protected:
  /// The length of the match, and the drafts.
  using Found = std::pair<int, std::vector<Token>>;

  /// The last of the tokens come from a step with so many drafts, which are all right. Those before them must
  /// go on from the slot's last text, unless the slot is new.
  Found look_up(const std::vector<Token>& tokens, int slot, bool is_new, int accepted = 0) {
    if (!rig_) rig_.emplace(*backend_, graph());
    const auto text = std::span(tokens);
    const Step step{.sequences = {{.sampled_rows = 1 + accepted,
                                   .slot = slot,
                                   .slot_is_new = is_new,
                                   .history = text.first(text.size() - 1 - accepted)}}};
    backend_->upload(rig_->address_of("carried"), text.last(1 + accepted).data(),
                     (1 + accepted) * int{sizeof(Token)});

    TableLayout layout;
    layout.reserve(speculation::LookupRow::first_word(kRows));
    StepTable table;
    table.reset(layout);
    std::vector<Token> drafts(accepted);
    for (int row = 0; row < accepted; ++row) drafts[row] = ~row;
    table.set_list<Token>(speculation::AcceptanceTable::kDrafts, drafts);
    texts_.forget_ended(step);
    texts_.write(step, table);
    rig_->run(table.words());

    Found found{0, std::vector<Token>(kMaxSpeculativeTokens)};
    backend_->download(&found.first, rig_->address_of("matched"), sizeof found.first);
    backend_->download(found.second.data(),
                       rig_->address_of("carried") + ~draft_of_slot(slot, 0) * sizeof(Token),
                       kMaxSpeculativeTokens * sizeof(Token));
    return found;
  }

  std::vector<Token> four_drafts_after(const std::vector<Token>& tokens) {
    std::vector<Token> drafts = look_up(tokens, 0, true).second;
    drafts.resize(4);
    return drafts;
  }

  [[nodiscard]] Found plainly(const std::vector<Token>& text) const {
    const int size = static_cast<int>(text.size());
    Found best{0, std::vector<Token>(kMaxSpeculativeTokens)};
    for (int end = 1; end < size; ++end) {
      int length = 0;
      while (length < std::min(end, lengths_.longest) && text[end - 1 - length] == text[size - 1 - length])
        ++length;
      if (length < std::max(best.first, lengths_.shortest)) continue;
      best.first = length;
      for (int index = 0; Token& draft : best.second) draft = text[end + index++ % (size - end)];
    }
    return best;
  }

  speculation::LookUpDrafts::Args lengths_{2, 16};

 private:
  static constexpr int kRows = 2;

  [[nodiscard]] Graph graph() const {
    const Layout few{DType::kI32, 1, kMaxNumSeqs};
    Graph graph(backend_->machine());
    const Value carried = graph.state("carried", {DType::kI32, 1, kDraftPlacesEnd});
    const Value drawn = speculation::accept_drafts(
        graph, {carried, graph.state("usages", few), graph.state("last_drawn", few),
                graph.state("accepted", few), graph.state("tables", few)});
    speculation::look_up_drafts(
        graph, {drawn, carried, graph.state("texts", texts_.layout()), graph.state("matched", few)},
        lengths_);
    return graph;
  }

  StoredTexts texts_{kRows, 3 * Text::kTileTokens};
  std::optional<Rig> rig_;
};

TEST_P(Lookup, TakesTheLongestMatchAndThenTheLatest) {
  EXPECT_THAT(four_drafts_after({1, 2, 3, 10, 11, 12, 13, 2, 3, 20, 21, 22, 1, 2, 3}),
              ElementsAre(10, 11, 12, 13));
  EXPECT_THAT(four_drafts_after({1, 2, 3, 10, 11, 12, 13, 2, 3, 20, 21, 22, 9, 2, 3}),
              ElementsAre(20, 21, 22, 9));
}

TEST_P(Lookup, GoesRoundALoopAndWithoutAMatchGivesZeros) {
  EXPECT_THAT(four_drafts_after({5, 6, 7, 5, 6}), ElementsAre(7, 5, 6, 7));
  EXPECT_EQ(look_up({5, 6, 7, 5}, 0, true), Found(0, std::vector<Token>(kMaxSpeculativeTokens)));
}

TEST_P(Lookup, KeepsToTheLengthsThatAreAskedFor) {
  lengths_ = {1, 1};
  EXPECT_THAT(four_drafts_after({1, 2, 10, 2, 20, 21, 22, 1, 2}), ElementsAre(20, 21, 22, 1));
}

// Three slots take turns at two rows.
TEST_P(Lookup, FollowsTextsThatGrowByWhatWasAccepted) {
  std::mt19937 random(1);
  std::vector<std::vector<Token>> texts(3);
  for (int round = 0; round < 30; ++round) {
    const int slot = static_cast<int>(random() % 3), accepted = static_cast<int>(random() % 16);
    const bool is_new = texts[slot].empty() || round == 20;
    if (is_new) texts[slot].clear();
    for (int added = accepted + 2 + static_cast<int>(random() % 20); added > 0; --added)
      texts[slot].push_back(static_cast<Token>(random() % 3));
    EXPECT_EQ(look_up(texts[slot], slot, is_new, accepted), plainly(texts[slot])) << round;
  }
}

TEST_P(Lookup, FindsTheLongestMatchesAtTheEdgesOfTiles) {
  lengths_.longest = speculation::kLongestMatch;
  std::mt19937 random(2);
  const auto any_token = [&] { return static_cast<Token>(random() % 100'000); };
  std::vector<Token> text(2 * Text::kTileTokens + 500);
  std::ranges::generate(text, any_token);
  look_up(text, 0, true);
  for (const bool is_of_stored : {false, true})
    for (const int beyond : {-1, 0, 1, 2}) {
      // The last look-up has stored all but one token.
      const int tile_end = is_of_stored ? static_cast<int>(text.size()) - 1 : Text::kTileTokens;
      const int end = tile_end - Text::kFollowing + beyond;
      text.push_back(any_token());
      for (int place = end - lengths_.longest; place < end; ++place) text.push_back(text[place]);
      const Found found = look_up(text, 0, false);
      EXPECT_EQ(found.first, lengths_.longest);
      EXPECT_EQ(found, plainly(text)) << end;
    }
}

VD_TEST_ON_EVERY_DEVICE(Lookup);

}  // namespace
}  // namespace vdcores::testing
