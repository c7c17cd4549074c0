// Products with packed weights. A vector of a tile's unit has the words of a few rows, and unpacks into
// vectors of pairs that lie as bf16 weights would.
#pragma once

#include "ops/simd/vectors.h"

namespace vdcores::simd {

template <class Set>
class PackedLoops {
 public:
  static void multiply(WeightFormat format, const Multiplication& job) {
    formats::with_format(format, [&]<class Format>() {
      static_assert(kMostUnpackingRows == 2);
      if constexpr (!formats::Tiling<Format>::kIsPlain)
        job.x.count == 1 ? multiply_tiles<Format, 1>(job) : multiply_tiles<Format, 2>(job);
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

  static constexpr int kVectorBytes = sizeof(Words), kGroupVectors = kGroupUnitBytes / kVectorBytes;
  static constexpr int kRowsInVector = kVectorBytes / kUnitBytes;
  static constexpr int kBlockUnits = formats::kBlockCols / kUnitCols;

  /// One block of a tile.
  template <class Format>
  class Block {
    using Tiling = formats::Tiling<Format>;

   public:
    /// The units of columns that share a factor.
    static constexpr int kRunUnits = Tiling::kHasGroups ? Format::kGroupCols / kUnitCols : kBlockUnits;

    [[gnu::always_inline]] Block(const std::byte* tile, int first_unit)
        : data_(tile + first_unit / kBlockUnits * Tiling::kBlockBytes) {
      if constexpr (Tiling::kHasGroups)
        for (int i = 0; i < Tiling::kGroups * kGroupRows; ++i) {
          factors_[i] = Tiling::scale(data_, 0, i).factor();
          if constexpr (Format::kHasZero) zeros_[i] = Tiling::scale(data_, 0, i).zero();
        }
    }

    void prefetch_later_one() const {
      constexpr int kLead = 4096, kLineBytes = 64;
      for (int byte = 0; byte < Tiling::kBlockBytes; byte += kLineBytes)
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data_) + kLead + byte),
                           0, 3);
    }

    /// Of the four units from `unit` on.
    [[gnu::always_inline]] void unpack(int vector, int unit, Words (&pairs)[4]) const {
      Words words[Format::kWords];
      VD_IN_REGISTERS
      for (int word = 0; word < Format::kWords; ++word)
        words[word] = V::template load<Words>(data_ + (unit / 4 * Format::kWords + word) * kGroupUnitBytes +
                                              vector * kVectorBytes);
      Format::unpack(words, pairs);
    }

    /// The patterns in the upper halves of `bits`, without their factors; see `formats::value_of`.
    [[gnu::always_inline]] Floats values(int vector, int unit, Words bits) const {
      if constexpr (Format::kShift > 0) {
        constexpr float kLeastNormal = formats::power_of_two(Format::kShift - 126);
        const Floats raised = V::as_floats((bits & 0x7FFF0000U) + (uint32_t{Format::kShift} << 23));
        const Floats lowered = 2 * raised - kLeastNormal;
        return V::as_floats(reinterpret_cast<Words>(raised < lowered ? raised : lowered) |
                            (bits & 0x80000000U));
      }
      const Floats plain = V::as_floats(bits & 0xFFFF0000U);
      return Format::kHasZero ? plain - by_row(zeros_, vector, unit) : plain;
    }

    [[gnu::always_inline]] Floats factors(int vector, int unit) const {
      return Tiling::kHasGroups ? by_row(factors_, vector, unit) : V::all(1);
    }

   private:
    [[gnu::always_inline]] static Floats by_row(const float* all, int vector, int unit) {
      return V::four_of_each(all + unit / kRunUnits * kGroupRows + vector * kRowsInVector);
    }

    const std::byte* data_;
    float factors_[greater(Tiling::kGroups, 1) * kGroupRows],
        zeros_[greater(Tiling::kGroups, 1) * kGroupRows];
  };

  template <class Format, int Height>
  [[gnu::noinline]] static void multiply_tiles(const Multiplication& job) {
    // x may end within a block.
    const int whole_units = job.x.units / kBlockUnits * kBlockUnits;
    WidenedUnit last_x[Height][kBlockUnits] = {};
    for (int row = 0; row < Height; ++row)
      std::memcpy(last_x[row], job.x.data + row * job.x.pitch + whole_units * sizeof(WidenedUnit),
                  (job.x.units - whole_units) * sizeof(WidenedUnit));

    for (int group = 0; group < job.groups; ++group) {
      Floats totals[kGroupVectors][Height] = {};
      for (int first = 0; first < job.x.units; first += kBlockUnits) {
        const Block<Format> block(job.weights + ptrdiff_t{group} * job.group_pitch, first);
        block.prefetch_later_one();
        const WidenedUnit* x[Height];
        for (int row = 0; row < Height; ++row)
          x[row] = first < whole_units
                       ? reinterpret_cast<const WidenedUnit*>(job.x.data + row * job.x.pitch) + first
                       : last_x[row];
        for (int vector = 0; vector < kGroupVectors; ++vector) add_block(block, vector, x, totals[vector]);
      }
      for (int row = 0; row < Height; ++row)
        for (int i = 0; i < kGroupRows; ++i) {
          const Floats& lanes = totals[i / kRowsInVector][row];
          const int lane = i % kRowsInVector * 4;
          job.sums[row * job.sums_pitch + group * kGroupRows + i] =
              (lanes[lane] + lanes[lane + 1]) + (lanes[lane + 2] + lanes[lane + 3]);
        }
    }
  }

  template <class Format, int Height>
  [[gnu::always_inline]] static void add_block(const Block<Format>& block, int vector,
                                               const WidenedUnit* (&x)[Height], Floats (&totals)[Height]) {
    Words pairs[4];
    Floats evens[Height] = {}, odds[Height] = {};
    VD_IN_REGISTERS
    for (int unit = 0; unit < kBlockUnits; ++unit) {
      if (unit % 4 == 0) block.unpack(vector, unit, pairs);
      const Floats even = block.values(vector, unit, pairs[unit % 4] << 16),
                   odd = block.values(vector, unit, pairs[unit % 4]);
      VD_IN_REGISTERS
      for (int row = 0; row < Height; ++row) {
        evens[row] += even * repeated(x[row][unit].even);
        odds[row] += odd * repeated(x[row][unit].odd);
        if ((unit + 1) % Block<Format>::kRunUnits != 0) continue;
        totals[row] += (evens[row] + odds[row]) * block.factors(vector, unit);
        evens[row] = odds[row] = Floats{};
      }
    }
  }

  static Floats repeated(const float* four) {
    return V::as_floats(Set::repeat(reinterpret_cast<const std::byte*>(four)));
  }

  static Words rounded_to_bf16(Floats values) {
    const auto words = reinterpret_cast<Words>(values);
    return (words + 0x7FFFU + (words >> 16 & 1U)) & 0xFFFF0000U;
  }

  template <class Format>
  [[gnu::noinline]] static void expand_tile(const std::byte* tile, int units, std::byte* to) {
    for (int first = 0; first < units; first += kBlockUnits) {
      const Block<Format> block(tile, first);
      block.prefetch_later_one();
      for (int vector = 0; vector < kGroupVectors; ++vector)
        for (int quad = 0; quad < kBlockUnits; quad += 4) {
          Words pairs[4];
          block.unpack(vector, quad, pairs);
          VD_IN_REGISTERS
          for (int i = 0; i < 4; ++i) {
            const Floats factors = block.factors(vector, quad + i);
            const Words plain =
                rounded_to_bf16(block.values(vector, quad + i, pairs[i] << 16) * factors) >> 16 |
                rounded_to_bf16(block.values(vector, quad + i, pairs[i]) * factors);
            std::memcpy(to + (first + quad + i) * kGroupUnitBytes + vector * kVectorBytes, &plain,
                        sizeof plain);
          }
        }
    }
  }
};

}  // namespace vdcores::simd
