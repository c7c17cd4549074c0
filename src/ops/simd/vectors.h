// Arithmetic on the vectors of an instruction set `Set`, which has:
//
//   Floats, Words     vectors of float and uint32_t
//   kAccumulators     how many of them a product may keep in registers, and
//   kMostRows         for how many rows of x
//   kMultipliesBf16   whether it has `dot(sums, a, b)`, which adds the products of pairs of bf16
//   repeat(unit)      16 bytes, as often as they fit in `Words`
//   widen(unit, to)   eight bf16 to floats
#pragma once

#include "ops/simd/target.h"

namespace vdcores::simd {

template <class Set>
struct Vectors {
  using Floats = typename Set::Floats;
  using Words = typename Set::Words;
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

  /// The first float four times, then the second, and so on.
  static Floats four_of_each(const float* from) { return four_of_each(from, kEachLane); }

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
  template <size_t... Lane>
  static Floats four_of_each(const float* from, std::index_sequence<Lane...> /*lanes*/) {
    return Floats{from[Lane / 4]...};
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
