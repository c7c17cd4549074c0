// How a step's attention is dealt over the cores.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <random>

#include "ops/attention/plan.h"

namespace vdcores::testing {
namespace {

/// A step's table, read back as each share's pieces.
class DealtStep {
 public:
  DealtStep(const AttentionShape& shape, std::vector<AttentionSequence> sequences, bool splits, int cores)
      : shape_(shape), sequences_(std::move(sequences)) {
    for (const AttentionSequence& sequence : sequences_) rows_ += sequence.rows;
    TableLayout layout;
    const AttentionMode mode =
        rows_ == std::ssize(sequences_) ? AttentionMode::kDecode : AttentionMode::kCausal;
    const AttentionPlan plan(shape, mode, rows_, splits, cores, layout);
    table_.reset(layout);
    for (AttentionSequence& sequence : sequences_)
      sequence.pages = table_.append<int32_t>(
          std::vector<int32_t>(ceil_div(sequence.position + sequence.rows, kPageRows)));
    plan.write(sequences_, table_);
    partial_rows_ = splits ? plan.partial_rows() : rows_;
    for (int share = 0; share < plan.shares(); ++share) {
      const int32_t* head = &table_.words()[plan.piece_list(share)];
      const auto* first = reinterpret_cast<const Piece*>(table_.words().data() + head[0]);
      shares_.emplace_back(first, first + head[1]);
    }
  }

  /// Every row and KV head sees each position of its window in exactly one piece, on the right page.
  void expect_covered() const {
    std::map<std::pair<int, int>, std::vector<const Piece*>> by_row_and_head;
    for (const std::vector<Piece>& pieces : shares_)
      for (const Piece& piece : pieces) {
        EXPECT_LE(piece.out_row + piece.queries.count, partial_rows_);
        for (int token = 0; token < piece.queries.count; ++token)
          by_row_and_head[{piece.queries.first + token, piece.pages.column / (2 * shape_.dim)}].push_back(
              &piece);
      }
    ASSERT_EQ(std::ssize(by_row_and_head), rows_ * shape_.kv_heads);
    for (int row = 0; const AttentionSequence& sequence : sequences_)
      for (int position = sequence.position; position < sequence.position + sequence.rows; ++position, ++row)
        for (int head = 0; head < shape_.kv_heads; ++head)
          expect_chain(by_row_and_head.at({row, head}), sequence, position);
  }

  /// The busiest core's KV bytes over the average's.
  double imbalance(int cores) const {
    std::vector<double> pages;
    pages.reserve(shares_.size());
    for (const std::vector<Piece>& pieces : shares_)
      pages.push_back(
          std::accumulate(pieces.begin(), pieces.end(), 0.0,
                          [](double total, const Piece& piece) { return total + piece.pages.count; }));
    return std::ranges::max(pages) * cores / std::reduce(pages.begin(), pages.end());
  }

 private:
  void expect_chain(std::vector<const Piece*> pieces, const AttentionSequence& sequence, int position) const {
    std::ranges::sort(pieces, {}, &Piece::begin);
    int reached = pieces.front()->begin;
    EXPECT_LE(reached, std::max(0, position + 1 - shape_.window));
    for (const Piece* piece : pieces) {
      EXPECT_EQ(piece->begin, std::exchange(reached, piece->end));
      EXPECT_EQ((piece->pages.first - sequence.pages) * kPageRows, piece->begin);
      EXPECT_EQ(piece->pages.count, ceil_div(piece->end - piece->begin, kPageRows));
      EXPECT_TRUE(piece->cache_row < 0 || piece == pieces.back());
    }
    EXPECT_GT(reached, position);
  }

  AttentionShape shape_;
  std::vector<AttentionSequence> sequences_;
  int rows_ = 0, partial_rows_ = 0;
  StepTable table_;
  std::vector<std::vector<Piece>> shares_;
};

TEST(AttentionPlan, CoversEveryPositionOnce) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
    const int kv_heads = up_to(8);
    const AttentionShape shape{kv_heads * up_to(16), kv_heads, 32 << up_to(4),
                               seed % 3 == 0 ? up_to(1000) : kNoWindow};
    std::vector<AttentionSequence> sequences(up_to(8));
    for (AttentionSequence& sequence : sequences)
      sequence = {.rows = seed % 4 == 0 && up_to(2) == 1 ? up_to(100) : 1,
                  .position = up_to(1 << up_to(14)) - 1};
    DealtStep(shape, sequences, seed % 5 != 0, up_to(188)).expect_covered();
  }
}

TEST(AttentionPlan, OneLongSequenceAmongShortOnesCostsItsBytes) {
  constexpr AttentionShape kShape{32, 8, 128};
  constexpr int kCores = 132;
  std::vector<AttentionSequence> sequences(8, {.rows = 1, .position = 128});
  EXPECT_LT(AttentionPlan::imbalance_bytes(kShape, sequences, kCores), 64 << 10);
  sequences[3].position = 32768;
  EXPECT_GT(AttentionPlan::imbalance_bytes(kShape, sequences, kCores), 10 << 20);
  EXPECT_GT(DealtStep(kShape, sequences, false, kCores).imbalance(kCores), 10);
  EXPECT_LT(DealtStep(kShape, sequences, true, kCores).imbalance(kCores), 1.1);
}

TEST(AttentionPlan, ContextsOfLargeHeadsAreCutAtAsManyBytes) {
  const auto imbalance = [](int dim) {
    return DealtStep({8, 2, dim}, {{.rows = 1, .position = 65536 / dim - 1}}, true, 8).imbalance(8);
  };
  EXPECT_LT(imbalance(128), 2);  // uncut, it would be 4
  for (const int dim : {256, 512}) EXPECT_EQ(imbalance(dim), imbalance(128)) << dim;
}

}  // namespace
}  // namespace vdcores::testing
