// Rows of x times groups of weights, read where they lie.
//
// A vector of a group holds one unit of a few weight rows, as four pairs each. It is multiplied by the same
// unit of a row of x, repeated, so each weight row sums up in four lanes, which are joined at the end.
#pragma once

#include "ops/simd/vectors.h"

namespace vdcores::simd {

template <class Set>
class ProductLoops {
 public:
  static void multiply(const Multiplication& job) {
    const int blocks = ceil_div(job.x.count, Set::kMostRows), height = ceil_div(job.x.count, blocks);
    const int passes = blocks * (kGroupVectors / width_for(height));
    // Further passes find the group in the cache, so memory is kept busy with the next one all the while.
    const int lead = passes == 1 ? kStreamingLead : job.group_pitch;
    for (int group = 0; group < job.groups; ++group) {
      const std::byte* weights = job.weights + ptrdiff_t{group} * job.group_pitch;
      Prefetcher ahead{reinterpret_cast<uintptr_t>(weights) + lead, ceil_div(kGroupUnitBytes, passes)};
      for (int row = 0; row < job.x.count; row += height)
        multiply_group(job, lesser(height, job.x.count - row), job.x.data + ptrdiff_t{row} * job.x.pitch,
                       weights, job.sums + (row * job.sums_pitch + group * kGroupRows), ahead);
    }
  }

 private:
  using V = Vectors<Set>;
  using Floats = typename Set::Floats;
  using Words = typename Set::Words;

  static constexpr int kVectorBytes = sizeof(Words), kLineBytes = 64;
  static constexpr int kGroupVectors = kGroupUnitBytes / kVectorBytes;
  static constexpr int kRowsInVector = kVectorBytes / kUnitBytes;
  static constexpr int kXUnitBytes = Set::kMultipliesBf16 ? kUnitBytes : sizeof(WidenedUnit);
  static constexpr int kStreamingLead = 4096;

  struct Prefetcher {
    uintptr_t address;  // may pass the end of the weights
    int step;           // for each unit
  };

  /// How many vectors of a group one pass takes.
  static constexpr int width_for(int height) {
    return lesser<int>(kGroupVectors, std::bit_floor<unsigned>(Set::kAccumulators / height));
  }

  template <int Height = Set::kMostRows>
  static void multiply_group(const Multiplication& job, int height, const std::byte* x,
                             const std::byte* weights, float* sums, Prefetcher& ahead) {
    if constexpr (Height > 1)
      if (height < Height) return multiply_group<Height - 1>(job, height, x, weights, sums, ahead);
    constexpr int kWidth = width_for(Height);
    for (int vector = 0; vector < kGroupVectors; vector += kWidth) {
      pass<Height, kWidth>(job, x, weights + vector * kVectorBytes, sums + vector * kRowsInVector, ahead);
      ahead.address += job.x.units * ahead.step;
    }
  }

  template <int Height, int Width>
  [[gnu::noinline]] static void pass(const Multiplication& job, const std::byte* x, const std::byte* weights,
                                     float* sums, Prefetcher ahead) {
    const ptrdiff_t x_pitch = job.x.pitch;
    Floats totals[Height][Width];
    VD_IN_REGISTERS
    for (int row = 0; row < Height; ++row) {
      VD_IN_REGISTERS
      for (int i = 0; i < Width; ++i) totals[row][i] = Floats{};
    }
    int units = job.x.units;
    do {
      VD_IN_REGISTERS
      for (int byte = 0; byte < Width * kVectorBytes; byte += kLineBytes)
        __builtin_prefetch(reinterpret_cast<const void*>(ahead.address + byte), 0, 3);
      VD_IN_REGISTERS
      for (int row = 0; row < Height; ++row) {
        VD_IN_REGISTERS
        for (int i = 0; i < Width; ++i)
          totals[row][i] = add_unit(totals[row][i], weights + i * kVectorBytes, x + row * x_pitch);
      }
      x += kXUnitBytes, weights += kGroupUnitBytes, ahead.address += ahead.step;
    } while (--units > 0);

    constexpr int kJoined = lesser(Width, 4);  // four vectors make one of results
    VD_IN_REGISTERS
    for (int row = 0; row < Height; ++row) {
      VD_IN_REGISTERS
      for (int i = 0; i < Width; i += kJoined) {
        const Floats results =
            V::pair_sums(V::pair_sums(totals[row][i], totals[row][i + 1]),
                         V::pair_sums(totals[row][i + kJoined - 2], totals[row][i + kJoined - 1]));
        put<kJoined * kRowsInVector>(sums + (row * job.sums_pitch + i * kRowsInVector), results,
                                     job.accumulates);
      }
    }
  }

  static Floats add_unit(Floats total, const std::byte* weights, const std::byte* x) {
    const Words pairs = V::template load<Words>(weights);
    if constexpr (Set::kMultipliesBf16) {
      return Set::dot(total, pairs, Set::repeat(x));
    } else {
      total += V::as_floats(pairs << 16) * V::as_floats(Set::repeat(x + offsetof(WidenedUnit, even)));
      return total +
             V::as_floats(pairs & 0xFFFF0000U) * V::as_floats(Set::repeat(x + offsetof(WidenedUnit, odd)));
    }
  }

  template <int Count>
  static void put(float* to, Floats results, bool accumulates) {
    Floats old{};
    if (accumulates) std::memcpy(&old, to, Count * sizeof(float));
    results += old;
    std::memcpy(to, &results, Count * sizeof(float));
  }
};

}  // namespace vdcores::simd
