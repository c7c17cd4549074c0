// Arithmetic on the vectors of an instruction set `Set`, which has:
//
//   Floats, Words     vectors of float and uint32_t
//   kAccumulators     how many of them a product may keep in registers, and
//   kMostRows         for how many rows of x
//   kMultipliesBf16   whether it has `dot(sums, a, b)`, which adds the products of pairs of bf16
//   repeat(unit)      16 bytes, as often as they fit in `Words`
//   widen(unit, to)   eight bf16 to floats
//   widen_f16(w, to)  the finite f16 in `Words`, to two `Floats`
//   halves_of(a, b)   the first half of one and the second of the other, if `Floats` has over four lanes
//   dot_i16(a, b)     the products of pairs of int16, added
//   doubled_e2m1(w)   pairs of `formats::Fp4` patterns, to twice their values as int16
#pragma once

#include "ops/simd/target.h"

namespace vdcores::simd {

template <class Set>
struct Vectors {
  using Floats = typename Set::Floats;
  using Words = typename Set::Words;
  using Ints = decltype(Words{} < Words{});
  static constexpr int kLanes = sizeof(Floats) / sizeof(float);

  template <class Vector = Floats>
  static Vector load(const void* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
  }
  static void store(float* to, Floats vector) { std::memcpy(to, &vector, sizeof vector); }
  static Floats all(float value) { return value - Floats{}; }
  static Floats as_floats(Words words) { return reinterpret_cast<Floats>(words); }
  static Floats max(Floats a, Floats b) { return a > b ? a : b; }

  /// 0, 1, 2 and so on.
  static Floats lane_numbers() { return lane_numbers(kEachLane); }

  static Floats from_signed(Words words) {
    return __builtin_convertvector(reinterpret_cast<Ints>(words), Floats);
  }

  /// One vector of a series in which each of `values` fills `Times` lanes.
  template <int Times>
  static Floats spread(const float* values, size_t vector) {
    return spread<Times>(values + vector * kLanes / Times, kEachLane);
  }

  /// One of two vectors in which the eight floats of `unit` repeat.
  static Floats unit_in_each_row(const float* unit, int vector) {
    return repeat_eight(unit + vector * kLanes % kUnitCols, kEachLane);
  }

  /// The lanes of `a`, then those of `b`, as bf16.
  static Words rounded_pairs(Floats a, Floats b) { return rounded_pairs(a, b, kEachLane); }

  /// The sums of neighbouring lanes: those of `a`, then those of `b`.
  static Floats pair_sums(Floats a, Floats b) { return pair_sums(a, b, kEachLane); }

  /// In every lane.
  template <int Distance = kLanes / 2>
  static Floats highest(Floats vector) {
    if constexpr (Distance == 0) {
      return vector;
    } else {
      return highest<Distance / 2>(max(vector, swapped<Distance>(vector, kEachLane)));
    }
  }

  /// For x <= 0, to about 3e-6. Exactly 1 at 0, and 0 where the result would be near the least float.
  static Floats exp(Floats x) {
    constexpr float kLog2E = 1.442695041F, kLn2 = 0.693147181F, kLeast = -80;
    constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
    const Floats rounded = x * kLog2E + kRounder, r = x - (rounded - kRounder) * kLn2;
    const Floats series = 1 + r * (1 + r * (1.F / 2 + r * (1.F / 6 + r * (1.F / 24 + r * (1.F / 120)))));
    const Floats power_of_two = as_floats((reinterpret_cast<Words>(rounded) + 127) << 23);
    return x < kLeast ? Floats{} : series * power_of_two;
  }

 private:
  static constexpr std::make_index_sequence<kLanes> kEachLane{};

  template <size_t... Lane>
  static Floats lane_numbers(std::index_sequence<Lane...> /*lanes*/) {
    return Floats{Lane...};
  }
  template <int Times, size_t... Lane>
  static Floats spread(const float* from, std::index_sequence<Lane...> /*lanes*/) {
    if constexpr (kLanes == 2 * Times) {
      return Set::halves_of(all(from[0]), all(from[1]));
    } else {
      return Floats{from[Lane / Times]...};
    }
  }
  template <size_t... Lane>
  static Floats repeat_eight(const float* from, std::index_sequence<Lane...> /*lanes*/) {
    if constexpr (kLanes <= kUnitCols) {
      return load(from);
    } else {
      using Eight = float __attribute__((vector_size(kUnitCols * sizeof(float))));
      const auto eight = load<Eight>(from);
      return __builtin_shufflevector(eight, eight, Lane % kUnitCols...);
    }
  }
  static Words rounded(Floats values) {
    const auto words = reinterpret_cast<Words>(values);
    return words + 0x7FFFU + (words >> 16 & 1U);
  }
  template <size_t... Lane>
  static Words rounded_pairs(Floats a, Floats b, std::index_sequence<Lane...> /*lanes*/) {
    // Shuffles within 16 bytes are the cheap ones, so all that crosses them is left to the end.
    const Floats even =
                     __builtin_shufflevector(a, b, (Lane / 4 * 4 + Lane % 2 * 2 + Lane / 2 % 2 * kLanes)...),
                 odd = __builtin_shufflevector(a, b,
                                               (Lane / 4 * 4 + Lane % 2 * 2 + Lane / 2 % 2 * kLanes + 1)...);
    const Words pairs = rounded(even) >> 16 | (rounded(odd) & 0xFFFF0000U);
    return __builtin_shufflevector(pairs, pairs,
                                   (Lane % (kLanes / 2) / 2 * 4 + Lane / (kLanes / 2) * 2 + Lane % 2)...);
  }
  template <size_t... Lane>
  static Floats pair_sums(Floats a, Floats b, std::index_sequence<Lane...> /*lanes*/) {
    return __builtin_shufflevector(a, b, 2 * Lane...) + __builtin_shufflevector(a, b, (2 * Lane + 1)...);
  }
  template <int Distance, size_t... Lane>
  static Floats swapped(Floats vector, std::index_sequence<Lane...> /*lanes*/) {
    return __builtin_shufflevector(vector, vector, (Lane ^ Distance)...);
  }
};

}  // namespace vdcores::simd
