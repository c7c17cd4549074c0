#include "ops/linear/cpu_product.h"

#include <cstring>
#include <vector>

#include "ops/linear/linear.h"

#if defined(__x86_64__) && defined(__GLIBC__)
#define VD_FOR_EACH_SIMD __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define VD_FOR_EACH_SIMD
#endif

namespace vdcores::cpu {
namespace {

constexpr int kUnitCols = kUnitBytes / sizeof(bf16);
using Floats = float __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));

/// One unit of a row of x, laid out like four rows of a weight's unit: the even columns, then the odd.
struct alignas(64) Spread {
  float even[16], odd[16];
};

VD_FOR_EACH_SIMD void multiply_tile(const std::byte* weights, const Spread* x, int units, float* sums) {
  Floats totals[4] = {};
  for (int unit = 0; unit < units; ++unit) {
    Floats even, odd;
    std::memcpy(&even, x[unit].even, sizeof even);
    std::memcpy(&odd, x[unit].odd, sizeof odd);
    for (Floats& total : totals) {
      Words words;
      std::memcpy(&words, weights, sizeof words);
      weights += sizeof words;
      total +=
          reinterpret_cast<Floats>(words << 16) * even + reinterpret_cast<Floats>(words & 0xFFFF0000U) * odd;
    }
  }
  for (int row = 0; row < kWeightGroup; ++row) {
    const Floats& total = totals[row / 4];
    const int lane = row % 4 * 4;
    sums[row] = (total[lane] + total[lane + 1]) + (total[lane + 2] + total[lane + 3]);
  }
}

}  // namespace

Product::Product(const Tile<bf16>& weights, const Tile<bf16>& x, const Tile<bf16>& gain)
    : pitch_(round_up(weights.rows, kWeightGroup)) {
  thread_local std::vector<Spread> spread;
  thread_local std::vector<float> sums, squares;
  const int units = x.cols / kUnitCols;
  spread.resize(units);
  sums.resize(size_t{1} * x.rows * pitch_);
  squares.assign(x.rows, 0);
  for (int row = 0; row < x.rows; ++row) {
    for (int col = 0; col < x.cols; col += 2) {
      auto [even, odd] = x.pair(row, col);
      squares[row] += even * even + odd * odd;
      if (gain.rows > 0) even *= gain(0, col), odd *= gain(0, col + 1);
      for (int lane = col / 2 % 4; lane < 16; lane += 4)
        spread[col / kUnitCols].even[lane] = even, spread[col / kUnitCols].odd[lane] = odd;
    }
    for (int first = 0; first < weights.rows; first += kWeightGroup)
      multiply_tile(reinterpret_cast<const std::byte*>(weights.at(first, 0)), spread.data(), units,
                    &sums[row * pitch_ + first]);
  }
  sums_ = sums.data();
  squares_ = squares.data();
}

}  // namespace vdcores::cpu
