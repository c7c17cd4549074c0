// One page of attention. Its keys lie as a group of weights does, so the scores are a product.
#pragma once

#include "ops/simd/product_loops.h"

namespace vdcores::simd {

/// Larger heads have loops of their own, since rows of values so far apart would compete for cache sets.
template <class Set, int MostCols = 128>
class AttentionLoops {
 public:
  static void attend(const PageAttention& job) {
    const Rows& queries = job.queries;
    if constexpr (MostCols < kMostHeadCols)
      if (queries.units * kUnitCols > MostCols)
        return AttentionLoops<Set, kMostHeadCols + kLanes>::attend(job);
    alignas(Floats) Values values;
    widen_values(job, values);
    for (int first = 0; first < queries.count; first += kBatch) {
      const int count = lesser(kBatch, queries.count - first);
      if (!sees_any(job.visible + first, count)) continue;
      alignas(Floats) float weights[kBatch][kGroupRows];
      float fades[kBatch];
      ProductLoops<Set>::multiply(
          {.x = {queries.data + first * queries.pitch, count, queries.pitch, queries.units},
           .weights = job.page,
           .groups = 1,
           .sums = weights[0],
           .sums_pitch = kGroupRows});
      for (int i = 0; i < count; ++i) fades[i] = weigh(job, first + i, weights[i]);
      const int dim = queries.units * kUnitCols;
      for (int i = 0; i < count; i += kMostMixed)
        mix({values, weights + i, fades + i, job.sums + (first + i) * dim, dim}, count - i);
    }
  }

 private:
  using V = Vectors<Set>;
  using Floats = typename Set::Floats;
  using Values = float[kGroupRows][MostCols];

  static constexpr int kLanes = V::kLanes, kPageVectors = kGroupRows / kLanes;
  static constexpr int kMostMixed = 4, kBatch = kMostMixed * Set::kMostRows;

  static bool sees_any(const Span* visible, int count) {
    for (int i = 0; i < count; ++i)
      if (visible[i].size > 0) return true;
    return false;
  }

  static void widen_values(const PageAttention& job, Values& values) {
    constexpr int kLineBytes = 64;
    const int units = job.queries.units;
    for (int unit = 0; unit < units; ++unit) {
      // Pages lie apart, so the processor cannot guess the next.
      for (int byte = 0; byte < 2 * kGroupUnitBytes; byte += kLineBytes)
        __builtin_prefetch(job.next_page + (2 * unit * kGroupUnitBytes + byte));
      const std::byte* from = job.page + (units + unit) * kGroupUnitBytes;
      VD_IN_REGISTERS
      for (int row = 0; row < kGroupRows; ++row)
        Set::widen(from + row * kUnitBytes, &values[row][unit * kUnitCols]);
    }
    // A weight of zero would not hide a NaN.
    for (int row = job.positions; row < kGroupRows; ++row) std::memset(values[row], 0, sizeof values[row]);
  }

  /// Turns a query's scores into weights. Returns the factor by which its earlier weights shrink.
  static float weigh(const PageAttention& job, int query, float* weights) {
    const Span visible = job.visible[query];
    Floats scores[kPageVectors], top = V::all(job.tops[query]);
    VD_IN_REGISTERS
    for (int i = 0; i < kPageVectors; ++i) {
      scores[i] = V::load(weights + i * kLanes) * job.score_scale;
      if (visible.size < kGroupRows) {
        const Floats place = V::lane_numbers() + static_cast<float>(i * kLanes - visible.begin);
        const Floats hidden = V::all(-INFINITY);
        scores[i] = place < 0 ? hidden : place < static_cast<float>(visible.size) ? scores[i] : hidden;
      }
      top = V::max(scores[i], top);
    }
    top = V::highest(top);
    const Floats fade = V::exp(job.tops[query] - top);
    job.tops[query] = top[0];
    VD_IN_REGISTERS
    for (int i = 0; i < kPageVectors; ++i) {
      const Floats weight = V::exp(scores[i] - top);
      float* total = job.totals + (query * kGroupRows + i * kLanes);
      V::store(weights + i * kLanes, weight);
      V::store(total, V::load(total) * fade + weight);
    }
    return fade[0];
  }

  /// Each query's sums fade, and gain the values times its weights.
  struct Mixture {
    const Values& values;
    const float (*weights)[kGroupRows];
    const float* fades;
    float* sums;
    int dim;
  };

  template <int Queries = kMostMixed>
  static void mix(const Mixture& mixture, int queries) {
    if constexpr (Queries > 1)
      if (queries < Queries) return mix<Queries - 1>(mixture, queries);
    constexpr int kWidth = Set::kAccumulators >= 4 * kMostMixed ? 4 : 2;
    int col = 0;
    for (; col + kWidth * kLanes <= mixture.dim; col += kWidth * kLanes)
      mix_columns<Queries, kWidth>(mixture, col);
    for (; col < mixture.dim; col += kLanes) mix_columns<Queries, 1>(mixture, col);
  }

  template <int Queries, int Width>
  static void mix_columns(const Mixture& mixture, int col) {
    const auto [values, weights, fades, all_sums, dim] = mixture;
    Floats sums[Queries][Width];
    VD_IN_REGISTERS
    for (int query = 0; query < Queries; ++query) {
      VD_IN_REGISTERS
      for (int i = 0; i < Width; ++i)
        sums[query][i] = V::load(all_sums + (query * dim + col + i * kLanes)) * fades[query];
    }
    VD_PRAGMA(GCC unroll 1)
    for (int row = 0; row < kGroupRows; ++row) {
      VD_IN_REGISTERS
      for (int query = 0; query < Queries; ++query) {
        VD_IN_REGISTERS
        for (int i = 0; i < Width; ++i)
          sums[query][i] += V::load(&values[row][col + i * kLanes]) * weights[query][row];
      }
    }
    VD_IN_REGISTERS
    for (int query = 0; query < Queries; ++query) {
      VD_IN_REGISTERS
      for (int i = 0; i < Width; ++i) V::store(all_sums + (query * dim + col + i * kLanes), sums[query][i]);
    }
  }
};

}  // namespace vdcores::simd
