// The products and attention of every instruction set that this processor has, against plain loops.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "ops/attention/attend_cpu.h"
#include "ops/linear/cpu_product.h"

namespace vdcores::cpu {
namespace {

/// Random numbers, with NaN wherever the layout has padding.
class Matrix {
 public:
  Matrix(int rows, int cols, int group, std::mt19937& random, float spread = 1)
      : layout_{DType::kBf16, rows, cols, group}, values_(layout_.bytes() / 2, bf16(NAN)) {
    std::uniform_real_distribution<float> draw(-spread, spread);
    for (int row = 0; row < rows; ++row)
      for (int col = 0; col < cols; ++col) (*this)(row, col) = bf16(draw(random));
  }

  bf16& operator()(int row, int col) { return values_[layout_.offset(row, col) / 2]; }

  Tile<bf16> tile(Span rows, Span cols) {
    return {reinterpret_cast<const std::byte*>(&(*this)(rows.begin, cols.begin)),
            rows.size,
            cols.size,
            static_cast<int>(layout_.pitch()),
            layout_.group_shift(),
            rows.begin};
  }
  Tile<bf16> all() { return tile({0, layout_.rows}, {0, layout_.cols}); }

 private:
  Layout layout_;
  std::vector<bf16> values_;
};

struct Pages {
  bool has_next() const { return !tiles.empty(); }
  Tile<bf16> next() {
    const Tile<bf16> first = tiles.front();
    tiles.erase(tiles.begin());
    return first;
  }

  std::vector<Tile<bf16>> tiles;
};

struct AttentionCase {
  int group = 3, dim = 64, tokens = 1, position = 40, window = 1 << 20;
  bool fresh = false;  // the token's own key and value are not in the pages
  float spread = 2;
};

class KernelsTest : public testing::TestWithParam<const simd::Kernels*> {
 protected:
  void check_product(const Tile<bf16>& weights, const Tile<bf16>& x, const Tile<bf16>& gain = {}) {
    SCOPED_TRACE(testing::Message() << x.rows << " x " << x.cols << " in groups of " << (1 << x.group_shift)
                                    << " times " << weights.rows << " weight rows");
    const Product product({weights}, x, gain, *GetParam());
    for (int row = 0; row < x.rows; ++row) {
      double squares = 0;
      for (int k = 0; k < x.cols; ++k) squares += x(row, k) * x(row, k);
      ASSERT_NEAR(product.squares(row), gain.rows > 0 ? squares : 0, 1e-5 * squares);
      for (int col = 0; col < weights.rows; ++col) {
        double sum = 0, magnitude = 0;
        for (int k = 0; k < x.cols; ++k) {
          const float term = (gain.rows > 0 ? bf16(x(row, k) * gain(0, k)) : x(row, k)) * weights(col, k);
          sum += term, magnitude += std::abs(term);
        }
        const Pair pair = product.pair(row, col & ~1);
        ASSERT_NEAR(col % 2 == 0 ? pair.first : pair.second, sum, 1e-6 * magnitude) << row << ", " << col;
      }
    }
  }

  void check_attention(const AttentionCase& one) {
    const int dim = one.dim, end = one.position + one.tokens;
    SCOPED_TRACE(testing::Message() << one.tokens << " tokens at " << one.position << ", " << one.group
                                    << " heads of " << dim << ", window " << one.window);
    const AttentionArgs args{one.group, dim, one.window, 1 / std::sqrt(static_cast<float>(dim))};
    const Piece piece{.queries = {0, one.tokens},
                      .position = one.position,
                      .begin = std::max(0, one.position + 1 - one.window) / kPageRows * kPageRows,
                      .end = end};
    Matrix queries(one.tokens, one.group * args.head_pitch(), 1, random_, one.spread);
    Matrix truth(end, 2 * dim, kPageRows, random_, one.spread);
    Matrix cache(round_up(end, kPageRows), 2 * dim, kPageRows, random_);
    std::vector<bf16> fresh;
    for (int position = 0; position < round_up(end, kPageRows); ++position)
      for (int col = 0; col < 2 * dim; ++col) {
        const bool is_fresh = one.fresh && position == one.position;
        if (is_fresh) fresh.push_back(truth(position, col));
        const CachePlace place = args.place_in_cache(position, col);
        cache(place.row, place.col) = is_fresh || position >= end ? bf16(NAN) : truth(position, col);
      }
    Pages pages;
    for (int first = piece.begin; first < end; first += kPageRows)
      pages.tiles.emplace_back(cache.tile({first, kPageRows}, {0, 2 * dim})).first_row -= piece.begin;

    PieceSoftmax softmax(args, piece, queries.all(), *GetParam());
    softmax.add_pages(pages, {fresh.data(), one.fresh ? 1 : 0});

    for (int query = 0; query < one.tokens * one.group; ++query) {
      const int token = query / one.group, first_col = query % one.group * args.head_pitch();
      const int after = one.position + token + 1;
      double total = 0;
      std::vector<double> sums(dim);
      for (int position = std::max(0, after - one.window); position < after; ++position) {
        double score = 0;
        for (int col = 0; col < dim; ++col) score += queries(token, first_col + col) * truth(position, col);
        const double weight = std::exp(score * args.score_scale);
        total += weight;
        for (int col = 0; col < dim; ++col) sums[col] += weight * truth(position, dim + col);
      }
      const double tolerance = 1e-5 * one.spread * one.spread;
      ASSERT_NEAR(softmax.top(query) + std::log(softmax.total(query)), std::log(total), tolerance) << query;
      for (int col = 0; col < dim; ++col)
        ASSERT_NEAR(softmax.sums(query)[col] / softmax.total(query), sums[col] / total, tolerance)
            << query << ", " << col;
    }
  }

  std::mt19937 random_{1};
};

TEST_P(KernelsTest, MultipliesEveryCountOfRowsInEveryLayout) {
  Matrix weights(37, 48, 16, random_), gain(1, 48, 1, random_);
  for (int rows = 1; rows <= 20; ++rows)
    for (const int group : {1, 8, 32}) {
      Matrix x(rows, 48, group, random_);
      check_product(weights.all(), x.all());
      check_product(weights.all(), x.all(), gain.all());
    }
}

TEST_P(KernelsTest, MultipliesPartOfALongK) {
  Matrix weights(48, 2048, 16, random_), gain(1, 2048, 1, random_);
  for (const Span k : {Span{16, 16}, Span{64, 1616}})
    for (const int rows : {1, 8, 13})
      for (const int group : {1, 16}) {
        Matrix x(rows, 2048, group, random_);
        check_product(weights.tile({16, 32}, k), x.tile({0, rows}, k));
        check_product(weights.tile({16, 32}, k), x.tile({0, rows}, k), gain.tile({0, 1}, k));
      }
}

TEST_P(KernelsTest, ARowsProductDoesNotDependOnTheOtherRows) {
  Matrix weights(16, 256, 16, random_), x(8, 256, 1, random_);
  const Pair alone = Product({weights.all()}, x.tile({0, 1}, {0, 256}), {}, *GetParam()).pair(0, 6);
  for (int rows = 2; rows <= 8; ++rows) {
    const Pair among = Product({weights.all()}, x.tile({0, rows}, {0, 256}), {}, *GetParam()).pair(0, 6);
    EXPECT_EQ(among.first, alone.first);
    EXPECT_EQ(among.second, alone.second);
  }
}

TEST_P(KernelsTest, AttendsWithEveryHeadSizeAndGroup) {
  for (int dim = 16; dim <= 256; dim += dim < kLargestSmallHead ? 16 : dim)
    for (const int group : {1, 2, 3, 4, 7, 16}) check_attention({.group = group, .dim = dim});
}

TEST_P(KernelsTest, AttendsToAFreshTokenAnywhereInItsPage) {
  for (int position = 0; position <= 33; ++position) check_attention({.position = position, .fresh = true});
}

TEST_P(KernelsTest, PromptsSeeOnlyTheirPastAndTheirWindow) {
  for (const int position : {0, 5, 32})
    for (const int window : {1, 7, 16, 21, 1 << 20})
      check_attention({.tokens = 40, .position = position, .window = window});
}

TEST_P(KernelsTest, AttendsWithScoresTooFarApartForAFloatsExponential) {
  check_attention({.tokens = 5, .position = 100, .spread = 16});
}

INSTANTIATE_TEST_SUITE_P(Supported, KernelsTest,
                         testing::ValuesIn(simd::supported_kernels().begin(),
                                           simd::supported_kernels().end()),
                         [](const auto& info) { return info.param->name; });

}  // namespace
}  // namespace vdcores::cpu
