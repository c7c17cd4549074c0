// When a draft network rests, and what it reads afterwards.
#include <gmock/gmock.h>

#include "engine/speculation/draft_budget.h"
#include "engine/speculation/draft_pages.h"

namespace vdcores::testing {
namespace {

using ::testing::ElementsAre;

TEST(DraftBudget, HoldsDraftsThatAlwaysFailToAHundredthAndStillTriesThem) {
  constexpr int kSteps = 50'000;
  for (const float of_feeding : {0.005F, 0.02F, 0.3F}) {
    DraftBudget budget(true);
    float spent = 0;
    int late_rounds = 0;
    for (int step = 0; step < kSteps; ++step) {
      budget.decide(true);
      const float cost = budget.rests() ? 0 : budget.allows_drafts() ? 0.5F : of_feeding;
      budget.add_step(cost, 0);
      spent += cost;
      late_rounds += step > kSteps / 2 && budget.allows_drafts() ? 1 : 0;
    }
    EXPECT_LT(spent, 0.0105 * kSteps) << of_feeding;
    EXPECT_GT(late_rounds, 100) << of_feeding;
  }
}

TEST(DraftBudget, EndsATrialWithItsFirstRoundIfThatCostsMoreThanItsCredit) {
  DraftBudget budget(true);
  int trials = 0;
  for (int step = 0; step < 5000; ++step) {
    budget.decide(true);
    if (!budget.allows_drafts()) {
      budget.add_step(0, 0);
      continue;
    }
    ++trials;
    budget.add_step(3, 0);
    budget.decide(true);
    ASSERT_TRUE(budget.rests()) << step;
  }
  EXPECT_GT(trials, 10);
}

TEST(DraftBudget, KeepsANetworkThatHasPaidThroughABadStretch) {
  DraftBudget budget(true);
  for (int step = 0; step < 200; ++step) {
    budget.decide(true);
    ASSERT_TRUE(budget.allows_drafts()) << step;
    budget.add_step(0.25F, step < 100 ? 1 : 0);
  }
}

TEST(DraftBudget, WakesNoNetworkForABatchThatIsTooLargeForDrafts) {
  DraftBudget budget(true);
  for (int step = 0; step < 2000; ++step) {
    budget.decide(false);
    ASSERT_TRUE(step < 100 || budget.rests()) << step;
    budget.add_step(budget.rests() ? 0 : 0.05F, 0);
  }
  budget.decide(true);
  EXPECT_FALSE(budget.rests());
}

TEST(DraftPages, ThatWereWrittenDuringARestAreLeftOutForEveryReader) {
  DraftPages known(10);
  Step step{.sequences = {{}}};
  const std::vector<PageId> all = {7, 3, 5, 2};
  const auto begin = [&](int position, int rows) {
    step.sequences[0] = {.position = position, .pages = std::span(all).first(pages_for(position + rows))};
    known.begin(step);
    return DraftPass{.parts = {{step.sequences.data(), position, std::vector<DraftPass::Row>(rows)}}};
  };
  const auto feed = [&](int position, int rows) {
    DraftPass pass = begin(position, rows);
    known.leave_out_gaps(pass, true);
    return pass.parts;
  };
  EXPECT_EQ(feed(0, 20).at(0).rows.size(), 20);
  begin(20, 20);
  EXPECT_TRUE(feed(40, 5).empty());
  const DraftPass::Part resumed = feed(45, 5).at(0);
  EXPECT_EQ(resumed.rows.size(), 2);
  EXPECT_EQ(resumed.position, 16);
  EXPECT_THAT(resumed.sequence->pages, ElementsAre(7, 2));
  EXPECT_EQ(feed(50, 1).at(0).position, 18);

  feed(0, 48);  // as a later owner of the same pages does
  EXPECT_THAT(feed(48, 1).at(0).sequence->pages, ElementsAre(7, 3, 5, 2));
}

}  // namespace
}  // namespace vdcores::testing
