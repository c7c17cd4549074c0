// One block of a tile of packed weights. A vector of one of its units has the words of a few rows, and
// unpacks into four vectors of pairs, which lie as bf16 weights would.
#pragma once

#include "ops/simd/vectors.h"

namespace vdcores::simd {

constexpr int kQuadUnits = formats::kQuadCols / kUnitCols,
              kBlockQuads = formats::kBlockCols / formats::kQuadCols;

template <class Set, class Format>
class PackedBlock {
  using V = Vectors<Set>;
  using Floats = typename Set::Floats;
  using Words = typename Set::Words;
  using Tiling = formats::Tiling<Format>;

 public:
  /// What `widen` leaves out. An integer's code becomes a subnormal f16.
  static constexpr float kF16Unit =
      formats::power_of_two(Format::kHasZero ? 24 : Format::kShift - (127 - 15));

  [[gnu::always_inline]] PackedBlock(const std::byte* tile, int index)
      : data_(tile + index * Tiling::kBlockBytes) {
    if constexpr (Tiling::kHasGroups)
      for (int i = 0; i < Tiling::kGroups * kGroupRows; ++i) {
        const auto& scale = Tiling::scale(data_, 0, i);
        factors_[i] = scale.factor();
        if constexpr (Format::kHasZero)
          offsets_[i] = (bit_cast<float>(Format::pattern(0) << 16) - scale.zero()) * scale.factor();
      }
  }

  /// A quarter of a later block. More at once would wait for each other.
  [[gnu::always_inline]] void prefetch(int quad) const {
    constexpr int kLead = 4096, kLineBytes = 64, kShare = Tiling::kBlockBytes / kBlockQuads;
    const uintptr_t first = reinterpret_cast<uintptr_t>(data_) + kLead + quad * kShare;
    VD_IN_REGISTERS
    for (int byte = 0; byte < kShare; byte += kLineBytes)
      __builtin_prefetch(reinterpret_cast<const void*>(first + byte), 0, 3);
  }

  [[gnu::always_inline]] void unpack(ptrdiff_t quad, ptrdiff_t vector, Words (&pairs)[kQuadUnits]) const {
    Words words[Format::kWords];
    VD_IN_REGISTERS
    for (int word = 0; word < Format::kWords; ++word)
      words[word] = V::template load<Words>(data_ + (quad * Format::kWords + word) * kGroupUnitBytes +
                                            vector * sizeof(Words));
    Format::unpack(words, pairs);
  }

  /// Every pattern fits an f16, which is widened at full speed even if it is subnormal. Each row gets eight
  /// lanes, with the unit's columns in order.
  [[gnu::always_inline]] static void widen(Words pairs, Floats (&to)[2]) {
    Set::widen_f16(
        Format::kHasZero ? pairs & 0x000F000FU : (pairs & 0x80008000U) | (pairs & 0x07FF07FFU) << 3, to);
  }

  /// For each row, those of the group that has this unit. A weight is its code times one, plus the other.
  const float* factors(size_t quad, int unit) const { return factors_ + group_of(quad, unit) * kGroupRows; }
  const float* offsets(size_t quad, int unit) const { return offsets_ + group_of(quad, unit) * kGroupRows; }

 private:
  static size_t group_of(size_t quad, int unit) {
    constexpr int kCols = greater(Format::kGroupCols, 1);
    return quad * formats::kQuadCols / kCols + unit * kUnitCols / kCols;
  }

  const std::byte* data_;
  float factors_[greater(Tiling::kGroups, 1) * kGroupRows],
      offsets_[greater(Tiling::kGroups, 1) * kGroupRows];
};

}  // namespace vdcores::simd
