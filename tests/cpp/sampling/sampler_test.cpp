// The sampler alone, on logits that the tests choose.
#include "engine/runner/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "ops/sampling/noise.h"
#include "ops/sampling/records.h"
#include "sampling/reference.h"
#include "support/devices.h"

namespace vdcores::testing {
namespace {

using sampling::Outcome;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

struct Row {
  std::vector<float> logits;
  SamplingParams params;
  uint64_t seed = 0;
  int draw = 0;
  std::vector<Token> allowed;  // empty: no mask
};

/// On a grid of `step`, so that scores are either equal or further apart than the sampler's keys.
std::vector<float> normal_logits(int vocab, float deviation, uint64_t seed, float step = 0x1p-14F) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> logits(vocab);
  for (float& logit : logits) logit = std::round(normal(random) / step) * step;
  return logits;
}

Token token_of(const Outcome& outcome) { return static_cast<Token>(outcome.drawn.token); }

class Sampling : public DeviceTest {
 protected:
  static bool is_emulated() { return GetParam() == Device::kEmulator; }

  void open_sampler(int vocab, int rows, int drawable = 0) {
    layout_ = {DType::kF32, rows, vocab};
    drawable_ = drawable > 0 ? drawable : vocab;
    logits_ = backend_->allocate(layout_.bytes());
    chosen_ = backend_->allocate(Layout{DType::kI32, 1, rows}.bytes());
    backend_->fill(logits_.get(), 0xFF, layout_.bytes());
    sampler_.emplace(*backend_, Sampler::Source{layout_, logits_.get(), chosen_.get(), drawable_},
                     Schedule{});
    outcomes_ = sampler_->allocate_outcomes();
  }

  std::vector<Outcome> draw(const std::vector<Row>& rows) {
    Step step;
    std::vector<uint32_t> masks;
    for (int index = 0; const Row& row : rows) {
      backend_->upload(logits_.get() + layout_.offset(index, 0), row.logits.data(),
                       layout_.cols * int64_t{sizeof(float)});
      step.sequences.push_back({.sampled_rows = 1,
                                .sampling = &row.params,
                                .seed = row.seed,
                                .draw = row.draw,
                                .masked = !row.allowed.empty(),
                                .slot = index++,
                                .slot_is_new = true});
      const size_t first = masks.size();
      if (!row.allowed.empty()) masks.resize(first + mask_words(layout_.cols));
      for (const Token token : row.allowed) masks[first + token / 32] |= 1U << token % 32;
    }
    sampler_->prepare(step);
    sampler_->launch(masks, outcomes_.get());
    backend_->wait();

    const auto* first = reinterpret_cast<const Outcome*>(outcomes_.get());
    std::vector<Token> chosen(rows.size());
    backend_->download(chosen.data(), chosen_.get(), std::ssize(chosen) * int64_t{sizeof(Token)});
    for (size_t index = 0; index < rows.size(); ++index) EXPECT_EQ(chosen[index], token_of(first[index]));
    return {first, first + rows.size()};
  }

  std::vector<double> scores_of(const Row& row) const {
    std::vector<double> scores = reference_scores(row.logits, row.params);
    for (Token token = 0; token < layout_.cols; ++token)
      if (token >= drawable_ || (!row.allowed.empty() && !std::ranges::binary_search(row.allowed, token)))
        scores[token] = -kInfinity;
    return scores;
  }

  /// What is kept is always the highest scores, so their number tells which they are.
  void expect_kept_sets(const std::vector<Row>& rows) {
    const std::vector<Outcome> outcomes = draw(rows);
    for (size_t index = 0; index < rows.size(); ++index) {
      SCOPED_TRACE(index);
      const std::vector<double> expected = reference_distribution(scores_of(rows[index]), rows[index].params);
      const double least = std::ranges::max(expected) * std::exp(-double{sampling::kNoiseReach});
      EXPECT_EQ(outcomes[index].kept, std::ranges::count_if(expected, [&](double p) { return p >= least; }));
      const Token token = token_of(outcomes[index]);
      EXPECT_GT(expected.at(token), 0);
      EXPECT_EQ(outcomes[index].logit, rows[index].logits.at(token));
    }
  }

  /// Pearson's test, five deviations out. Few large pools of like tokens show a slight slope best.
  void expect_frequencies(Row row, int draws) {
    const std::vector<double> expected = reference_distribution(scores_of(row), row.params);
    std::vector<int> counts(expected.size());
    for (int first = 0; first < draws; first += layout_.rows) {
      std::vector<Row> rows(layout_.rows, row);
      for (int index = 0; index < layout_.rows; ++index)
        rows[index].seed = index, rows[index].draw = first / layout_.rows;
      for (const Outcome& outcome : draw(rows)) ++counts.at(token_of(outcome));
    }
    double chi_square = 0, due = 0, seen = 0, pools = 0;
    for (const Token token : sorted_tokens(expected)) {
      ASSERT_TRUE(expected[token] > 0 || counts[token] == 0) << token;
      due += expected[token] * draws;
      seen += counts[token];
      if (due < draws / 16.0) continue;
      chi_square += (seen - due) * (seen - due) / due;
      due = seen = 0;
      ++pools;
    }
    ASSERT_GE(pools, 5);
    EXPECT_LT(chi_square, pools + 5 * std::sqrt(2 * pools));
  }

  Layout layout_;
  int drawable_ = 0;
  Buffer logits_, chosen_, outcomes_;
  std::optional<Sampler> sampler_;
};

TEST_P(Sampling, KeptSetsAreThoseOfASort) {
  constexpr int kVocab = 5003;
  open_sampler(kVocab, 16, 4990);
  const std::vector<SamplingParams> options = {
      {},
      {.top_k = 1},
      {.top_k = 50},
      {.top_k = 5000},
      {.top_p = 1e-30F},
      {.top_p = 0.5F},
      {.top_p = 0.9F},
      {.min_p = 0.05F},
      {.min_p = 1},
      {.temperature = 0.3F, .top_p = 0.95F},
      {.temperature = 1e6F, .top_k = 3},
      {.temperature = 1e-5F, .top_k = 7},
      {.temperature = 0.7F, .top_k = 20, .top_p = 0.8F},
      {.temperature = 2, .top_k = 900, .top_p = 0.99F, .min_p = 0.01F}};
  std::vector<float> holed = normal_logits(kVocab, 2, 5);
  for (int token = 0; token < kVocab; token += 3) holed[token] = token % 2 == 0 ? -kInfinity : kNan;
  const std::vector<std::vector<float>> shapes = {normal_logits(kVocab, 0.1F, 1), normal_logits(kVocab, 8, 2),
                                                  normal_logits(kVocab, 2, 3, 1),
                                                  std::vector<float>(kVocab, -3), holed};
  for (int shape = 0; const std::vector<float>& logits : shapes) {
    SCOPED_TRACE(shape++);
    std::vector<Row> rows;
    rows.reserve(options.size());
    for (const SamplingParams& params : options) rows.push_back({logits, params, rows.size()});
    expect_kept_sets(rows);
  }
}

TEST_P(Sampling, ALargeVocabularyIsCutExactly) {
  constexpr int kVocab = 151'936;
  open_sampler(kVocab, 1);
  expect_kept_sets({{normal_logits(kVocab, 0.5F, 1), {.top_p = 0.9F}}});
  if (is_emulated()) return;
  expect_kept_sets({{normal_logits(kVocab, 3, 2), {.top_k = 40'000, .top_p = 0.95F}}});
  expect_kept_sets({{std::vector<float>(kVocab, 1), {.top_p = 0.5F}}});  // the heaviest that a bin can be
}

TEST_P(Sampling, RowsWithoutNumbersStillGiveAnAllowedToken) {
  constexpr int kVocab = 2500;
  open_sampler(kVocab, 4, 2400);
  std::vector<float> overflowed = normal_logits(kVocab, 1, 1);
  overflowed[1234] = overflowed[2450] = kInfinity;
  const SamplingParams params{.top_k = 5, .top_p = 0.9F, .top_logprobs = 3};
  const std::vector<Outcome> outcomes = draw({{std::vector(kVocab, kNan), params},
                                              {std::vector(kVocab, kNan), params, 0, 0, {2077}},
                                              {std::vector(kVocab, -kInfinity), params, 0, 0, {31}},
                                              {overflowed, params}});
  EXPECT_EQ(outcomes[0].kept, 2400);
  EXPECT_LT(token_of(outcomes[0]), 2400);
  EXPECT_EQ(token_of(outcomes[1]), 2077);
  EXPECT_EQ(token_of(outcomes[2]), 31);
  EXPECT_EQ(token_of(outcomes[3]), 1234);
}

TEST_P(Sampling, MasksAndBiasesComeBeforeTheCut) {
  constexpr int kVocab = 9001;
  open_sampler(kVocab, 8, 8990);
  const std::vector<float> logits = normal_logits(kVocab, 2, 1);
  std::vector<Token> sparse;
  for (Token token = 5; token < kVocab; token += 7) sparse.push_back(token);
  SamplingParams biased{.top_p = 0.7F};
  for (Token token = 0; token < kVocab; token += 31)
    biased.logit_bias[token] = static_cast<float>(token % 13 - 5);
  expect_kept_sets({{logits, {.top_k = 10}, 1, 0, sparse},
                    {logits, biased},
                    {logits, biased, 2, 0, sparse},
                    {logits, {}, 3, 0, {0, 2047, 2048, 8989, 8990}},
                    {logits, {.logit_bias = {{8989, 100}}}},
                    {logits, {.logit_bias = {{4, 100}, {8995, 100}}}, 4, 0, sparse}});
}

TEST_P(Sampling, GreedyRowsTakeTheLowestOfTheHighest) {
  constexpr int kVocab = 6000;
  open_sampler(kVocab, 4);
  std::vector<float> logits = normal_logits(kVocab, 1, 1);
  logits[5999] = logits[3000] = logits[3001] = 9;
  const std::vector<Outcome> outcomes =
      draw({{logits, {.temperature = 0}},
            {logits, {.temperature = 0, .top_p = 0.5F, .logit_bias = {{3000, -1}}}},
            {logits, {.temperature = 0}, 0, 0, {17, 5999}}});
  EXPECT_EQ(token_of(outcomes[0]), 3000);
  EXPECT_EQ(token_of(outcomes[1]), 3001);
  EXPECT_EQ(token_of(outcomes[2]), 5999);
}

TEST_P(Sampling, TopLogprobsAreTheModelsOwn) {
  constexpr int kVocab = 7001, kDrawable = 6900;
  open_sampler(kVocab, 2, kDrawable);
  std::vector<float> rising = normal_logits(kVocab, 1, 2);
  std::ranges::sort(rising);
  const std::vector<Row> rows = {{normal_logits(kVocab, 2, 1, 0.5F),
                                  {.temperature = 3, .logit_bias = {{1, 50}}, .top_logprobs = 20},
                                  0,
                                  0,
                                  {1, 2}},
                                 {rising, {.temperature = 0, .top_logprobs = 5}}};
  draw(rows);
  for (int index = 0; const Row& row : rows) {
    constexpr float kLogTotal = 16;
    const Sample sample = Sampler::read(outcomes_.get(), index++, kLogTotal);
    EXPECT_EQ(sample.logprob, row.logits.at(sample.token) - kLogTotal);
    const std::vector<Token> order =
        sorted_tokens(reference_scores(std::span(row.logits).first(kDrawable), {}));
    for (int place = 0; place < row.params.top_logprobs; ++place) {
      EXPECT_EQ(sample.top[place].token, order[place]);
      EXPECT_EQ(sample.top[place].logprob, row.logits[order[place]] - kLogTotal);
    }
  }
}

TEST_P(Sampling, FrequenciesFollowTheDistribution) {
  const int vocab = is_emulated() ? 40 : 1100, draws = is_emulated() ? 256 : 8192;
  open_sampler(vocab, 64);
  expect_frequencies({normal_logits(vocab, 1.5F, 1), {.temperature = 0.8F, .min_p = 0.001F}}, draws);
  if (is_emulated()) return;
  expect_frequencies({normal_logits(vocab, 2, 2), {.temperature = 1.5F, .top_k = 200, .top_p = 0.9F}},
                     draws / 2);
  expect_frequencies({std::vector<float>(vocab, 0), {}}, draws);
}

TEST_P(Sampling, ASeededRowIgnoresItsNeighboursPlaceAndBatch) {
  constexpr int kVocab = 4500;
  open_sampler(kVocab, 16);
  const std::vector<float> logits = normal_logits(kVocab, 1, 1, 0x1p-30F);
  const Row neighbour{normal_logits(kVocab, 3, 2), {.top_k = 9, .top_p = 0.5F}, 7};
  for (const SamplingParams& params : {SamplingParams{}, SamplingParams{.top_p = 0.9F}}) {
    const Row row{logits, params, 7, 3};
    const Outcome alone = draw({row})[0];
    for (const int size : {2, 11}) {
      std::vector<Row> rows(size, neighbour);
      rows.back() = row;
      const Outcome among = draw(rows).back();
      EXPECT_EQ(token_of(among), token_of(alone));
      EXPECT_EQ(among.drawn.value, alone.drawn.value);
      EXPECT_EQ(among.kept, alone.kept);
    }
    for (const Outcome& other :
         draw({{logits, params, 8, 3}, {logits, params, 7, 4}, {logits, params, 3, 7}}))
      EXPECT_NE(token_of(other), token_of(alone));
  }
}

TEST_P(Sampling, AScoredTokenGetsItsLogitAndRankBesideAnyDraw) {
  constexpr int kVocab = 4501, kDrawable = 4400;
  open_sampler(kVocab, 8, kDrawable);
  const std::vector<float> logits = normal_logits(kVocab, 2, 1, 0.125F);  // with many ties
  const auto drawable = std::span(logits).first(kDrawable);
  const auto best = static_cast<Token>(std::ranges::max_element(drawable) - drawable.begin());
  const std::vector<Token> tokens = {0, 2047, 2048, best, kVocab - 1};
  for (int row = 0; row < 6; ++row)
    backend_->upload(logits_.get() + layout_.offset(row, 0), logits.data(), kVocab * int64_t{sizeof(float)});

  for (const float top_p : {1.F, 0.5F}) {
    const SamplingParams params{.top_p = top_p, .logit_bias = {{7, 100}}, .prompt_logprobs = 2};
    sampler_->prepare({{{.sampled_rows = 6, .scored_tokens = tokens, .sampling = &params}}});
    sampler_->launch({}, outcomes_.get());
    backend_->wait();
    for (int row = 0; const Token token : tokens) {
      const Sample sample = Sampler::read(outcomes_.get(), row++, 0);
      EXPECT_EQ(sample.logprob, logits[token]);
      EXPECT_EQ(sample.rank, 1 + std::ranges::count_if(drawable, [&](float x) { return x > logits[token]; }));
      EXPECT_EQ(sample.top[0].token, best);
    }
    EXPECT_EQ(Sampler::read(outcomes_.get(), 5, 0).token, 7);
  }
}

VD_TEST_ON_EVERY_DEVICE(Sampling);

TEST(SamplingPrograms, EveryOneFitsTheLargestAndTheSmallestCard) {
  for (const char* card : {"h100", "rtx-3070"}) {
    const std::unique_ptr<Backend> backend = open(Device::kEmulator, Machine::named(card));
    const Layout layout{DType::kF32, kMaxNumSeqs, 151'936};
    const Buffer logits = backend->allocate(layout.bytes()),
                 chosen = backend->allocate(layout.rows * int64_t{sizeof(Token)});
    Sampler sampler(*backend, {layout, logits.get(), chosen.get(), layout.cols}, {});
    EXPECT_NO_THROW(sampler.load_all()) << card;
  }
}

TEST(Noise, IsGumbelAndWithinItsBounds) {
  constexpr float kLeast = 0x1p-33F, kMost = 1 - 0x1p-24F;
  EXPECT_LT(sampling::gumbel(kLeast) - sampling::gumbel(kMost), sampling::kNoiseReach);
  for (int step = 0; step < 33 * 16; ++step) {
    const float u = std::exp2(static_cast<float>(step) / 16) * kLeast;
    EXPECT_NEAR(sampling::gumbel(u), -std::log(-std::log1p(-double{u})), 1e-5);
    EXPECT_GT(sampling::gumbel_bound(u), sampling::gumbel(u));
  }
}

}  // namespace
}  // namespace vdcores::testing
