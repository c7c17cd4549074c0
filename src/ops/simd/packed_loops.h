// Products with packed weights.
#pragma once

#include "ops/simd/packed_sums.h"

namespace vdcores::simd {

template <class Set>
class PackedLoops {
 public:
  static void multiply(WeightFormat format, const Multiplication& job, std::byte* scratch) {
    formats::with_format(format, [&]<class Format>() {
      if constexpr (Format::kHasZero || std::is_base_of_v<formats::Fp4, Format>) {
        multiply_with<IntegerSums<Set, Format>, Format>(job, scratch);
      } else if constexpr (!formats::Tiling<Format>::kIsPlain) {
        multiply_with<FloatSums<Set, Format>, Format>(job, scratch);
      }
    });
  }

  static void expand(WeightFormat format, const std::byte* tile, int units, std::byte* to) {
    formats::with_format(format, [&]<class Format>() {
      if constexpr (!formats::Tiling<Format>::kIsPlain) expand_tile<Format>(tile, units, to);
    });
  }

 private:
  using V = Vectors<Set>;
  using Floats = typename Set::Floats;
  using Words = typename Set::Words;

  static constexpr int kGroupVectors = kGroupUnitBytes / sizeof(Words);

  template <class Sums, class Format>
  [[gnu::noinline]] static void multiply_with(const Multiplication& job, std::byte* scratch) {
    using Quad = typename Sums::Quad;
    static_assert(sizeof(Quad) <= formats::kQuadCols * sizeof(float));
    auto* x = reinterpret_cast<Quad*>(scratch);  // [quad][row]
    for (int unit = 0; unit < job.x.units; unit += kQuadUnits)
      for (int row = 0; row < job.x.count; ++row) {
        const std::byte* from = job.x.data + ptrdiff_t{row} * job.x.pitch + unit * kUnitBytes;
        std::byte last[kQuadUnits * kUnitBytes];
        if (const int left = job.x.units - unit; left < kQuadUnits) {
          std::memset(last, 0, sizeof last);
          from = static_cast<std::byte*>(std::memcpy(last, from, left * kUnitBytes));
        }
        Sums::stage(from, x[unit / kQuadUnits * job.x.count + row]);
      }
    for (int group = 0; group < job.groups; ++group)
      job.x.count == 1 ? multiply_tile<Sums, Format, 1>(job, group, x)
                       : multiply_tile<Sums, Format, kMostUnpackingRows>(job, group, x);
  }

  template <class Sums, class Format, int MostRows>
  [[gnu::noinline]] static void multiply_tile(const Multiplication& job, int group,
                                              const typename Sums::Quad* x) {
    constexpr int kSumVectors = kGroupRows / V::kLanes, kTotals = kSumVectors * Sums::kRowLanes;
    const int rows = MostRows == 1 ? 1 : job.x.count, quads = ceil_div(job.x.units, kQuadUnits);
    Floats totals[MostRows][kTotals] = {}, of_zeros[MostRows][kSumVectors] = {};
    for (int first = 0; first < quads; first += kBlockQuads) {
      const PackedBlock<Set, Format> block(job.weights + ptrdiff_t{group} * job.group_pitch,
                                           first / kBlockQuads);
      const int count = lesser(kBlockQuads, quads - first);
      VD_NOT_UNROLLED
      for (int quad = 0; quad < count; ++quad, x += rows) {
        block.prefetch(quad);
        if constexpr (MostRows == 1) {
          VD_IN_REGISTERS
          for (int vector = 0; vector < kGroupVectors; ++vector) Sums::add(block, quad, vector, x, 1, totals);
        } else {
          VD_NOT_UNROLLED
          for (int vector = 0; vector < kGroupVectors; ++vector)
            Sums::add(block, quad, vector, x, rows, totals);
        }
        if constexpr (Format::kHasZero)
          for (int row = 0; row < rows; ++row)
            for (int i = 0; i < kSumVectors; ++i)
              of_zeros[row][i] += V::load(block.offsets(quad, 0) + i * V::kLanes) * x[row].sum;
      }
    }
    for (int row = 0; row < rows; ++row) {
      Floats* lanes = totals[row];
      for (int count = kTotals / 2; count >= kSumVectors; count /= 2)
        for (int i = 0; i < count; ++i) lanes[i] = V::pair_sums(lanes[2 * i], lanes[2 * i + 1]);
      for (int i = 0; i < kSumVectors; ++i)
        V::store(job.sums + (row * job.sums_pitch + group * kGroupRows + i * V::kLanes),
                 lanes[i] * Sums::kLastFactor + of_zeros[row][i]);
    }
  }

  template <class Format>
  [[gnu::noinline]] static void expand_tile(const std::byte* tile, int units, std::byte* to) {
    using Block = PackedBlock<Set, Format>;
    for (int index = 0; index * kBlockQuads * kQuadUnits < units; ++index) {
      const Block block(tile, index);
      VD_NOT_UNROLLED
      for (int quad = 0; quad < kBlockQuads; ++quad, to += kQuadUnits * kGroupUnitBytes) {
        block.prefetch(quad);
        VD_NOT_UNROLLED
        for (ptrdiff_t vector = 0; vector < kGroupVectors; ++vector) {
          Words pairs[kQuadUnits];
          block.unpack(quad, vector, pairs);
          VD_IN_REGISTERS
          for (int unit = 0; unit < kQuadUnits; ++unit) {
            Floats weights[2];
            Block::widen(pairs[unit], weights);
            VD_IN_REGISTERS
            for (int half = 0; half < 2; ++half) {
              Floats factors = V::all(Block::kF16Unit);
              if constexpr (Format::kGroupCols > 0)
                factors *= V::template spread<kUnitCols>(block.factors(quad, unit), 2 * vector + half);
              weights[half] *= factors;
              if constexpr (Format::kHasZero)
                weights[half] += V::template spread<kUnitCols>(block.offsets(quad, unit), 2 * vector + half);
            }
            pairs[unit] = V::rounded_pairs(weights[0], weights[1]);
          }
          VD_IN_REGISTERS
          for (int unit = 0; unit < kQuadUnits; ++unit)
            std::memcpy(to + unit * kGroupUnitBytes + vector * sizeof(Words), &pairs[unit], sizeof(Words));
        }
      }
    }
  }
};

}  // namespace vdcores::simd
