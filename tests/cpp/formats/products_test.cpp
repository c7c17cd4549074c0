// Every format in every product, against weights that are worked out here from the formats' definitions.
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "ops/formats/formats.h"
#include "ops/formats/round_weights.h"
#include "ops/linear/linear.h"
#include "support/devices.h"
#include "support/rig.h"

namespace vdcores::testing {
namespace {

using namespace formats;

float e4m3(int code) {
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  const float size = exponent == 0 ? std::ldexp(mantissa, -9) : std::ldexp(8 + mantissa, exponent - 10);
  return (code & 0x80) != 0 ? -size : size;
}

float e2m1(int code) {
  constexpr float kSizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return (code & 8) != 0 ? -kSizes[code & 7] : kSizes[code & 7];
}

/// Random codes and scales of a format, and the weights that they mean.
struct RandomWeight {
  RandomWeight(WeightFormat format, int rows, int cols, std::mt19937& random) {
    const FormatInfo info = FormatInfo::of(format);
    const auto below = [&](int end) { return static_cast<int>(random() % end); };
    const auto any_factor = [&] { return std::uniform_real_distribution<float>(0.001F, 0.004F)(random); };
    for (int row = 0; row < rows; ++row) {
      stored.row_factors.push_back(info.has_row_factor ? any_factor() : 1);
      float factor = 1;
      for (int col = 0; col < cols; ++col) {
        if (info.group_cols > 0 && col % info.group_cols == 0) {
          factor = format == kId<MxFp4>   ? std::ldexp(1.F, below(6) - 3)
                   : format == kId<NvFp4> ? e4m3(below(4) == 0 ? below(9) : below(127))
                                          : any_factor();
          stored.factors.push_back(factor);
          stored.zeros.push_back(below(17));
        }
        const int code = info.words == 2 ? below(127) + 128 * below(2) : below(16);
        stored.codes.push_back(code);
        const float value = info.words == 2 ? e4m3(code)
                            : info.has_zero ? static_cast<float>(code - stored.zeros.back())
                                            : e2m1(code);
        values.push_back(value * factor * stored.row_factors.back());
      }
    }
  }

  QuantizedRows stored;
  std::vector<float> values;
};

std::vector<float> normal_bf16(size_t count, std::mt19937& random) {
  std::vector<float> values(count);
  for (float& value : values) value = bf16(std::normal_distribution<float>()(random));
  return values;
}

struct Shape {
  int rows, outputs, cols;
  bool is_normed_and_gated;
};

class Formats : public DeviceTest {
 protected:
  /// Fills the weight "w", and returns its values.
  std::vector<float> write_weight(Rig& rig, WeightFormat format, int rows, int cols) {
    if (format == kId<Bf16>) {
      const std::vector<float> values = normal_bf16(size_t{1} * rows * cols, random_);
      return rig.write("w", values), values;
    }
    if (format == kId<Packed12>) {
      std::vector<float> values = normal_bf16(size_t{1} * rows * cols, random_);
      for (size_t i = 0; i < values.size(); ++i)
        values[i] = std::ldexp(values[i], static_cast<int>(i / cols % 3) - 6);
      rig.write("plain", values);
      const Buffer scratch = backend_->allocate(rounding_scratch_bytes(rows, cols));
      EXPECT_TRUE(round_weights(*backend_, format, rig.address_of("plain"), rows, cols, rig.address_of("w"),
                                scratch.get()));
      return values;
    }
    const RandomWeight weight(format, rows, cols, random_);
    std::vector<std::byte> tiles(FormatInfo::of(format).layout(rows, cols).bytes());
    for (int row = 0; row < rows; ++row) pack_row(format, weight.stored, row, cols, tiles.data(), row);
    backend_->upload(rig.address_of("w"), tiles.data(), std::ssize(tiles));
    return weight.values;
  }

  /// Returns the first row of results, whose operands depend on nothing but the format and the weight's
  /// shape.
  std::vector<float> check(WeightFormat format, Shape shape, std::string_view options_of_schedule = "") {
    random_.seed(7);
    const auto [rows, outputs, cols, is_fused] = shape;
    SCOPED_TRACE(fmt::format("{}: {} x {} x {}", FormatInfo::of(format).name, rows, outputs, cols));
    const Schedule schedule = Schedule::parse(options_of_schedule);
    Graph graph(backend_->machine(), schedule);
    const bool is_narrow = rows <= narrow_rows(backend_->machine(), schedule);
    const int group =
        backend_->machine().tensor_cores ? static_cast<int>(std::bit_ceil(lesser<unsigned>(rows, 256))) : 1;
    const Value x = graph.constant("x", {DType::kBf16, rows, cols, is_fused && !is_narrow ? 1 : group});
    graph.constant("plain", {DType::kBf16, outputs, cols, kWeightGroup});
    LinearOptions options{.gate = is_fused, .format = format};
    if (is_fused) options.norm = {graph.constant("gain", {DType::kBf16, 1, cols}), 1e-5F};
    const Value y = linear(graph, "product", x, weight_constant(graph, "w", outputs, cols, format), options);
    graph.export_to(y, graph.state("y", {DType::kF32, y.rows, y.cols}));
    Rig rig(*backend_, graph);

    const std::vector<float> weights = write_weight(rig, format, outputs, cols);
    const std::vector<float> gains = normal_bf16(cols, random_),
                             inputs = normal_bf16(size_t{1} * rows * cols, random_);
    rig.write("x", inputs);
    if (is_fused) rig.write("gain", gains);
    rig.run();

    const std::vector<float> got = rig.read("y");
    double error = 0, size = 0;
    for (int row = 0; row < rows; ++row) {
      const auto product = [&](int output) {
        double sum = 0, squares = 0;
        for (int k = 0; k < cols; ++k) {
          const double input = inputs[row * cols + k];
          sum += input * (is_fused ? gains[k] : 1) * weights[output * cols + k], squares += input * input;
        }
        return is_fused ? sum / std::sqrt(squares / cols + 1e-5) : sum;
      };
      for (int col = 0; col < y.cols; ++col) {
        double expected = product(is_fused ? col / kGateRun * kWeightGroup + col % kGateRun : col);
        if (is_fused)
          expected *=
              product(col / kGateRun * kWeightGroup + kGateRun + col % kGateRun) / (1 + std::exp(-expected));
        error += std::pow(got[row * y.cols + col] - expected, 2), size += expected * expected;
      }
    }
    // Decoding rounds no weight. Otherwise each of a gate's two products may round weights and x to bf16.
    const bool is_exact =
        !is_fused && is_narrow && !schedule.deterministic && (rows <= kNarrowRows || backend_->is_gpu());
    EXPECT_LT(std::sqrt(error / size), is_exact ? 1e-4 : is_fused ? 6e-3 : 2.5e-3);
    return {got.begin(), got.begin() + y.cols};
  }

  void check_all(std::initializer_list<Shape> shapes, std::string_view schedule = "") {
    for (int format = 0; format <= static_cast<int>(kId<NvFp4>); ++format)
      for (const Shape& shape : shapes) check(static_cast<WeightFormat>(format), shape, schedule);
  }

 private:
  std::mt19937 random_;
};

TEST_P(Formats, NarrowProducts) {
  check_all({{1, 40, 4496, false},
             {2, 160, 2640, true},
             {3, 232, 48, false},
             {8, 304, 2224, false},
             {1, 320, 1024, true}});
}

TEST_P(Formats, NarrowProductsOfMoreThanEightRows) {
  if (!backend_->machine().tensor_cores) GTEST_SKIP() << "a CPU has no such product";
  check_all({{11, 200, 1232, false}, {16, 160, 592, true}});
}

// An odd last tile, a last task whose stacks are shared by several teams, and a k that ends within a step.
TEST_P(Formats, NarrowProductsOfStackedTiles) {
  if (!backend_->machine().tensor_cores) GTEST_SKIP() << "a CPU has no such product";
  check_all({{7, 144, 2320, true}, {13, 104, 1296, false}, {8, 48, 4112, false}},
            "cores=1 narrow_rows=16 tile=128");
}

TEST_P(Formats, NarrowProductsCutAlongK) {
  if (!backend_->machine().tensor_cores) GTEST_SKIP() << "a CPU does not cut them";
  check(kId<Bf16>, {8, 48, 4624, false}, "cores=4");
  for (const WeightFormat format : {kId<Packed12>, kId<Int4<128>>})
    check(format, {16, 176, 2640, false}, "cores=2 narrow_rows=16 k_splits=2");
  check(kId<Fp8>, {16, 48, 2048, false}, "cores=4 narrow_rows=16 k_splits=2 polled_rows=16");
}

TEST_P(Formats, DeterministicProductsHaveTheSameBitsNarrowOrWide) {
  if (!backend_->machine().tensor_cores) GTEST_SKIP() << "a CPU has only the wide one";
  // The second has more chains than warps.
  for (const auto& [shape, schedule] :
       {std::pair{Shape{1, 144, 1104, true}, "deterministic=1 cores=1"},
        {Shape{9, 48, 1552, false}, "deterministic=1 cores=1 k_splits=4 bulk_slots=2 small_slots=1"}})
    for (int format = 0; format <= static_cast<int>(kId<NvFp4>); ++format) {
      Shape wide = shape;
      wide.rows = kMostNarrowRows + 1;
      EXPECT_EQ(check(static_cast<WeightFormat>(format), shape, schedule),
                check(static_cast<WeightFormat>(format), wide, schedule))
          << "format " << format << " with " << schedule;
    }
}

// The compiler takes cores from a product to make room for a small step's attention.
TEST_P(Formats, DeterministicProductsHaveTheSameBitsOnFewerCores) {
  if (!backend_->machine().tensor_cores) GTEST_SKIP() << "a CPU has no placement to speak of";
  const Shape shape{1, 32, 1104, false};
  EXPECT_EQ(check(kId<Bf16>, shape, "deterministic=1 sms=0"), check(kId<Bf16>, shape, "deterministic=1"));
}

// As on a card with little shared memory, where the warps that share a tile must let x pass.
TEST_P(Formats, NarrowProductsWithFewSlots) {
  for (const int outputs : {16, 64})
    check(kId<Int4<128>>, {8, outputs, 8192, false}, "cores=1,bulk_slots=2,small_slots=1");
  check(kId<Packed12>, {8, 16, 4096, false}, "cores=1,bulk_slots=1,small_slots=1");
}

// From a slot for each chunk that the teams take at once, a team goes on by up to a whole lap.
TEST_P(Formats, NarrowProductsWithJustEnoughSlots) {
  for (const WeightFormat format : {kId<Bf16>, kId<Fp8>})
    check(format, {1, 64, 3072, true}, "cores=1,bulk_slots=4");
  for (const int slots : {4, 7, 8})
    check(kId<Packed12>, {8, 128, 1536, false},
          fmt::format("cores=1 narrow_rows=16 tile=128 bulk_slots={}", slots));
}

TEST_P(Formats, WideProducts) { check_all({{9, 150, 1232, false}, {40, 160, 368, true}}, "narrow_rows=8"); }

TEST_P(Formats, TheWidestProducts) { check_all({{130, 48, 208, false}}); }

VD_TEST_ON_EVERY_DEVICE(Formats);

}  // namespace
}  // namespace vdcores::testing
