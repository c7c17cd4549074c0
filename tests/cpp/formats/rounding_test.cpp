#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "graph/step_table.h"
#include "ops/formats/gather.h"
#include "ops/formats/round_weights.h"
#include "ops/linear/linear.h"
#include "support/devices.h"
#include "support/rig.h"

namespace vdcores::testing {
namespace {

constexpr int kRows = 21, kCols = 1040;
constexpr WeightFormat kPacked12 = formats::kId<formats::Packed12>, kFp8 = formats::kId<formats::Fp8>;

class Rounding : public DeviceTest {
 protected:
  Rounding() {
    std::mt19937 random(3);
    for (float& weight : weights_) weight = bf16(std::normal_distribution<float>(0, 0.02F)(random));
  }

  float& at(int row, int col) { return weights_[row * kCols + col]; }

  /// Whether the weights were accepted. `rounded_` is what they became, and `looked_up_` their rows 20 and 3.
  bool round(WeightFormat format) {
    Graph graph(backend_->machine());
    graph.constant("plain", {DType::kBf16, kRows, kCols, kWeightGroup});
    const Value rows =
        gather_weights(graph, "rows", weight_constant(graph, "w", kRows, kCols, format), format, 0, 2);
    graph.export_to(rows, graph.state("y", {DType::kF32, 2, kCols}));
    Rig rig(*backend_, graph);
    rig.write("plain", weights_);
    const Buffer scratch = backend_->allocate(rounding_scratch_bytes(kRows, kCols));
    const bool accepted = round_weights(*backend_, format, rig.address_of("plain"), kRows, kCols,
                                        rig.address_of("w"), scratch.get());
    std::vector<std::byte> tiles(FormatInfo::of(format).layout(kRows, kCols).bytes());
    backend_->download(tiles.data(), rig.address_of("w"), std::ssize(tiles));
    rounded_.clear();
    for (int row = 0; row < kRows; ++row)
      std::ranges::copy(values_of_row(format, tiles.data(), row, kCols), std::back_inserter(rounded_));
    rig.run(std::vector{20, 3});
    looked_up_ = rig.read("y");
    return accepted;
  }

  std::vector<float> weights_ = std::vector<float>(kRows * kCols), rounded_, looked_up_;
};

TEST_P(Rounding, Packed12ChangesOnlyWeightsFarBelowTheirRowsLargest) {
  at(3, 0) = 0.125F, at(3, 1) = 0x1.FEp-17F, at(3, 2) = -0x1.02p-18F, at(3, 3) = 0x1.8p-24F,
        at(3, 4) = 1e-30F;
  ASSERT_TRUE(round(kPacked12));
  const float* row = &rounded_[3 * kCols];
  EXPECT_EQ(std::vector(row, row + 5), (std::vector{0.125F, 0x1.FEp-17F, -0x1p-18F, 0x1p-23F, 0.F}));
  for (size_t i = 0; i < weights_.size(); ++i)
    ASSERT_NEAR(rounded_[i], weights_[i], std::abs(weights_[i]) < 0x1p-17F ? 0x1p-25F : 0) << i;
}

TEST_P(Rounding, Packed12KeepsZeroRowsSubnormalsAndHugeRowsExactly) {
  for (int col = 0; col < kCols; ++col) {
    at(0, col) = 0;
    at(1, col) = std::ldexp(static_cast<float>(col % 255 - 127), -133);
    at(2, col) = std::ldexp(static_cast<float>(col % 255 - 127), 120);
    at(3, col) = col % 2 == 0 ? 0 : 0.5F;
    at(4, col) = col < kCols / 2 ? 0 : 0.5F;  // whole blocks of zeros
  }
  ASSERT_TRUE(round(kPacked12));
  for (int i = 0; i < 5 * kCols; ++i) ASSERT_EQ(rounded_[i], weights_[i]) << i;
}

TEST_P(Rounding, Packed12TakesAnOutlierUntilItCostsTheRestOfItsRow) {
  at(20, 1030) = 4;
  EXPECT_TRUE(round(kPacked12));
  for (const float outlier : {256.F, 1e30F, INFINITY, NAN}) {
    at(20, 1030) = outlier;
    EXPECT_FALSE(round(kPacked12)) << outlier;
  }
}

TEST_P(Rounding, Fp8TakesTheNearestCodeUnderEachRowsFactor) {
  std::fill_n(&at(0, 0), kCols, 0);
  std::ranges::copy(std::vector{-448.F, 17.F, 19.F, 17.5F, 0x1p-10F, 0x1.8p-9F, 0x1.Fp-7F}, &at(3, 0));
  ASSERT_TRUE(round(kFp8));
  const float* row = &rounded_[3 * kCols];
  EXPECT_EQ(std::vector(row, row + 7), (std::vector{-448.F, 16.F, 20.F, 18.F, 0.F, 0x1p-8F, 0x1p-6F}));
  for (size_t i = 0; i < weights_.size(); ++i)
    ASSERT_NEAR(rounded_[i], weights_[i], std::abs(weights_[i]) / 16 + (i / kCols == 3 ? 0x1p-10F : 1e-6F))
        << i;
}

TEST_P(Rounding, PackedRowsCanBeLookedUp) {
  for (const WeightFormat format : {kPacked12, kFp8}) {
    round(format);
    for (int col = 0; col < kCols; ++col) {
      ASSERT_EQ(looked_up_[col], rounded_[20 * kCols + col]) << col;
      ASSERT_EQ(looked_up_[kCols + col], rounded_[3 * kCols + col]) << col;
    }
  }
}

VD_TEST_ON_EVERY_DEVICE(Rounding);

}  // namespace
}  // namespace vdcores::testing
