// The products with packed weights of every instruction set that this processor has, against plain loops.

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

#include "ops/formats/formats.h"
#include "ops/formats/storage.h"
#include "ops/linear/cpu_product.h"

namespace vdcores::cpu {
namespace {

constexpr int kOutputs = 32, kCols = 336;

float sum_of(const Product& product, int row, int output) {
  const Pair pair = product.pair(row, output / 2 * 2);
  return output % 2 == 0 ? pair.first : pair.second;
}

class PackedKernelsTest : public testing::TestWithParam<const simd::Kernels*> {
 protected:
  /// Every code and scale may occur, subnormals too.
  void make_weights(WeightFormat format) {
    const FormatInfo info = FormatInfo::of(format);
    const Layout layout = info.layout(kOutputs, kCols);
    tiles_.resize(layout.bytes());
    for (std::byte& byte : tiles_) byte = static_cast<std::byte>(random_());
    const int pitch = static_cast<int>(layout.pitch());
    std::byte* factors = &tiles_[pitch - formats::kTileUnitBytes];
    QuantizedRows row{.row_factors = {0.5}};
    for (int output = 0; output < kOutputs; ++output) {
      if (info.group_cols == 0) {
        *reinterpret_cast<float*>(factors + output / kWeightGroup * pitch +
                                  output % kWeightGroup * kUnitBytes) = 0.5;
        continue;
      }
      row.codes.resize(kCols), row.factors.resize(info.groups_in(kCols)),
          row.zeros.resize(row.factors.size());
      for (uint8_t& code : row.codes) code = random_() % (1 << 4 * info.words);
      for (float& factor : row.factors) factor = std::ldexp(1.F, static_cast<int>(random_() % 3));
      for (uint8_t& zero : row.zeros) zero = random_() % 16;
      pack_row(format, row, 0, kCols, tiles_.data(), output);
    }
    weights_ = {{tiles_.data(), kOutputs, layout.cols, pitch, 4}, format, {factors, kOutputs, 8, pitch, 4}};
  }

  std::vector<bf16> random_x(int rows, float size = 1) {
    std::vector<bf16> x(size_t{1} * rows * kCols);
    for (bf16& value : x) value = bf16(size * std::normal_distribution<float>()(random_));
    return x;
  }

  Product multiply(const std::vector<bf16>& x) const {
    const int rows = static_cast<int>(x.size() / kCols);
    return {
        weights_, {reinterpret_cast<const std::byte*>(x.data()), rows, kCols, 2 * kCols}, {}, *GetParam()};
  }

  /// The root of the squared errors over that of the squared sums.
  double error(const std::vector<bf16>& x) const {
    const Product product = multiply(x);
    double errors = 0, sums = 0;
    for (int output = 0; output < kOutputs; ++output) {
      const std::vector<float> weights = values_of_row(weights_.format, tiles_.data(), output, kCols);
      for (int row = 0; row < std::ssize(x) / kCols; ++row) {
        double sum = 0;
        for (int col = 0; col < kCols; ++col) sum += double{weights[col]} * float{x[row * kCols + col]};
        errors += std::pow(sum_of(product, row, output) - sum, 2), sums += sum * sum;
      }
    }
    return std::sqrt(errors / sums);
  }

  template <class Check>
  void for_each_format(Check check) {
    for (int format = 1; format <= static_cast<int>(formats::kId<formats::NvFp4>); ++format) {
      SCOPED_TRACE(FormatInfo::of(static_cast<WeightFormat>(format)).name);
      make_weights(static_cast<WeightFormat>(format));
      check();
    }
  }

 private:
  std::mt19937 random_{5};
  std::vector<std::byte> tiles_;
  Product::Weights weights_;
};

TEST_P(PackedKernelsTest, AnyNumberOfRows) {
  for_each_format([&] {
    for (const int rows : {1, 2, 3, 8, 9}) EXPECT_LT(error(random_x(rows)), 3e-5) << rows;
  });
}

TEST_P(PackedKernelsTest, InputsOfAnySize) {
  for_each_format([&] {
    for (const float size : {1e-20F, 1e20F}) EXPECT_LT(error(random_x(1, size)), 3e-5) << size;
    std::vector<bf16> x = random_x(1);
    x[40] = bf16(-0x1.FEp12F), x[300] = bf16(0x1.FEp8F);
    EXPECT_LT(error(x), 1e-4);
    EXPECT_EQ(sum_of(multiply(random_x(1, 0)), 0, 3), 0);
  });
}

TEST_P(PackedKernelsTest, WhatIsNotFiniteSpoilsOnlyItsOwnRow) {
  for_each_format([&] {
    std::vector<bf16> x = random_x(3);
    x[7] = bf16(NAN), x[2 * kCols + 333] = bf16(INFINITY);
    const Product product = multiply(x);
    EXPECT_TRUE(std::isnan(sum_of(product, 0, 5)) && std::isfinite(sum_of(product, 1, 5)) &&
                !std::isfinite(sum_of(product, 2, 5)));
  });
}

INSTANTIATE_TEST_SUITE_P(Supported, PackedKernelsTest,
                         testing::ValuesIn(simd::supported_kernels().begin(),
                                           simd::supported_kernels().end()),
                         [](const auto& info) { return info.param->name; });

}  // namespace
}  // namespace vdcores::cpu
