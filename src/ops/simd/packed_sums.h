// Two ways to multiply 32 columns of packed weights, in registers, by a few rows of x. Each has:
//
//   Quad, stage       those columns of a row of x, and how they are made from bf16
//   kRowLanes         in how many lanes of `totals` each row of the weights sums up
//   kLastFactor       what the totals lack
//   add               which takes one vector of the weights' units
#pragma once

#include "ops/simd/packed_block.h"

namespace vdcores::simd {

template <class Set, class Format>
struct FloatSums {
  using V = Vectors<Set>;
  using Floats = typename Set::Floats;
  using Block = PackedBlock<Set, Format>;
  static_assert(!Format::kHasZero && Format::kGroupCols % formats::kQuadCols == 0);

  static constexpr int kRowLanes = kUnitCols;
  static constexpr float kLastFactor = Block::kF16Unit;

  struct Quad {
    float units[kQuadUnits][kUnitCols];
  };

  static void stage(const std::byte* x, Quad& to) {
    for (int unit = 0; unit < kQuadUnits; ++unit) Set::widen(x + unit * kUnitBytes, to.units[unit]);
  }

  template <int TotalsPitch>
  [[gnu::always_inline]] static void add(const Block& block, int quad, ptrdiff_t vector, const Quad* x,
                                         int rows, Floats (*totals)[TotalsPitch]) {
    typename Set::Words pairs[kQuadUnits];
    Floats weights[kQuadUnits][2];
    block.unpack(quad, vector, pairs);
    VD_IN_REGISTERS
    for (int unit = 0; unit < kQuadUnits; ++unit) Block::widen(pairs[unit], weights[unit]);
    for (int row = 0; row < rows; ++row) {
      VD_IN_REGISTERS
      for (int half = 0; half < 2; ++half) {
        Floats& total = totals[row][2 * vector + half];
        Floats sum = weights[0][half] * V::unit_in_each_row(x[row].units[0], half);
        if constexpr (Format::kGroupCols == 0) sum += total;
        VD_IN_REGISTERS
        for (int unit = 1; unit < kQuadUnits; ++unit)
          sum += weights[unit][half] * V::unit_in_each_row(x[row].units[unit], half);
        if constexpr (Format::kGroupCols > 0)
          sum = total + sum * V::template spread<kRowLanes>(block.factors(quad, 0), 2 * vector + half);
        total = sum;
      }
    }
  }
};

/// Four-bit weights are small integers, and one instruction multiplies twice as many of those as of floats.
/// For that, 32 columns of x share a power of two and keep 15 bits: all of bf16's, but for values 128 times
/// smaller than the largest among them.
template <class Set, class Format>
struct IntegerSums {
  using V = Vectors<Set>;
  using Floats = typename Set::Floats;
  using Words = typename Set::Words;
  using Block = PackedBlock<Set, Format>;

  static constexpr int kRowLanes = kUnitCols / 2;
  static constexpr float kLastFactor = Format::kHasZero ? 1 : 0.5;

  struct alignas(kUnitBytes) Quad {
    int16_t steps[formats::kQuadCols];
    float step, sum;
  };

  static void stage(const std::byte* x, Quad& to) {
    constexpr int kBits = 15, kLeastExponent = 32, kNotFinite = 255;
    uint16_t bits[formats::kQuadCols], peak = 0;
    std::memcpy(bits, x, sizeof bits);
    for (const uint16_t value : bits) peak = greater<uint16_t>(peak, value & 0x7FFF);
    const int exponent = greater(peak >> 7, kLeastExponent) + 1 - kBits;
    const auto inverse = bit_cast<float>((2 * 127 - exponent) << 23);
    uint32_t sum = 0;
    for (int col = 0; col < formats::kQuadCols; ++col) {
      constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
      const auto rounded =
          bit_cast<uint32_t>(bit_cast<float>(uint32_t{bits[col]} << 16) * inverse + kRounder);
      to.steps[col] = static_cast<int16_t>(rounded);
      sum += rounded - bit_cast<uint32_t>(kRounder);
    }
    to.step = peak >> 7 == kNotFinite ? NAN : bit_cast<float>(exponent << 23);
    to.sum = static_cast<float>(static_cast<int32_t>(sum)) * to.step;
  }

  template <int TotalsPitch>
  [[gnu::always_inline]] static void add(const Block& block, int quad, ptrdiff_t vector, const Quad* x,
                                         int rows, Floats (*totals)[TotalsPitch]) {
    constexpr int kRunUnits = lesser(Format::kGroupCols / kUnitCols, kQuadUnits),
                  kRuns = kQuadUnits / kRunUnits;
    Words weights[kQuadUnits];
    Floats factors[kRuns];
    block.unpack(quad, vector, weights);
    VD_IN_REGISTERS
    for (Words& pairs : weights) pairs = Format::kHasZero ? pairs & 0x000F000FU : Set::doubled_e2m1(pairs);
    VD_IN_REGISTERS
    for (int run = 0; run < kRuns; ++run)
      factors[run] = V::template spread<kRowLanes>(block.factors(quad, run * kRunUnits), vector);
    for (int row = 0; row < rows; ++row) {
      Floats sum{};
      VD_IN_REGISTERS
      for (int run = 0; run < kRuns; ++run) {
        Words steps{};
        VD_IN_REGISTERS
        for (int unit = run * kRunUnits; unit < (run + 1) * kRunUnits; ++unit)
          steps +=
              Set::dot_i16(weights[unit],
                           Set::repeat(reinterpret_cast<const std::byte*>(x[row].steps + unit * kUnitCols)));
        sum = run == 0 ? V::from_signed(steps) * factors[run] : sum + V::from_signed(steps) * factors[run];
      }
      totals[row][vector] += sum * x[row].step;
    }
  }
};

}  // namespace vdcores::simd
