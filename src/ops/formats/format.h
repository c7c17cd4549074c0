// What a weight format is. It is one small type, and every product on every device is written against it:
//
//   kName           as listings spell it
//   kWords          the words that hold eight weights: a pair from each of four neighbouring units
//   unpack, pack    between those words and the pairs, which are bf16 *patterns*; a word may be a vector
//   pattern(code)   of a code as checkpoints store it
//   kShift          a pattern is 2^kShift too small, so that even a subnormal needs no arithmetic
//   kHasRowFactor   whether each row has a factor, which multiplies its sums
//   kGroupCols      how many columns of a row share a `Scale`, or 0
//   Scale           has `factor()`, and with `kHasZero` a `zero()` that is taken off first
//   kLift           if not 0, a pattern times its factor is exact in bf16, and `Scale::lifted()` is a pair of
//                   that factor times 2^kLift
//
// So a weight is (pattern * 2^kShift - zero) * factor * row factor.
//
// A tile has 16 rows, and is a series of blocks of 128 columns. A block is units of codes, grouped as any
// matrix is (base/layout.h), and then its scales as [group][row]. One more unit for each row ends the tile,
// and begins with the row's factor. So any columns of a tile are one bulk copy, and `ldmatrix` hands every
// lane the words of its own part of an MMA's operand.
#pragma once

#include "base/layout.h"
#include "base/math.h"

namespace vdcores {

/// Weights come in tiles of this many rows, as tensor cores take them.
constexpr int kWeightGroup = 16;

/// A format's place in `formats::All`.
enum class WeightFormat : uint8_t { kBf16 };

/// A pair of bf16, each 2 to this power.
VD_SHARED constexpr uint32_t both_halves(int exponent) { return (exponent + 127U) * 0x00800080U; }

namespace formats {

constexpr int kBlockCols = 128;
/// The columns of one `unpack`.
constexpr int kQuadCols = 32;
/// One unit of each row of a tile.
constexpr int kTileUnitBytes = kWeightGroup * kUnitBytes;

// A vector wider than the build's must be unpacked inside the function that was compiled for it.
#if VD_HOST
#define VD_UNPACK [[gnu::always_inline]] static inline
#else
#define VD_UNPACK static VD_DEVICE
#endif

VD_SHARED constexpr float power_of_two(int exponent) {
  float power = 1;
  for (; exponent > 0; --exponent) power *= 2;
  for (; exponent < 0; ++exponent) power /= 2;
  return power;
}

/// The defaults of a format.
struct Unscaled {
  static constexpr int kShift = 0, kGroupCols = 0, kLift = 0;
  static constexpr bool kHasRowFactor = false, kHasZero = false;
  struct Scale {};
};

struct Bf16 : Unscaled {
  static constexpr auto kName = "bf16";
  static constexpr int kWords = 4;

  template <class Word>
  VD_UNPACK void unpack(const Word* words, Word (&pairs)[4]) {
    pairs[0] = words[0], pairs[1] = words[1], pairs[2] = words[2], pairs[3] = words[3];
  }
};

/// Where the parts of a format's tiles lie.
template <class Format>
struct Tiling {
  static constexpr bool kIsPlain = std::is_same_v<Format, Bf16>;
  static constexpr bool kHasGroups = Format::kGroupCols > 0;
  static constexpr int kGroups = kHasGroups ? kBlockCols / greater(Format::kGroupCols, 1) : 0;
  static constexpr int kBlockUnits = kBlockCols / kQuadCols * Format::kWords;
  static constexpr int kCodeBytes = kBlockUnits * kTileUnitBytes;
  static constexpr int kBlockBytes =
      kCodeBytes + kGroups * kWeightGroup * int{sizeof(typename Format::Scale)};
  static_assert(kBlockBytes % kUnitBytes == 0);
  /// To programs a weight is a matrix of two-byte elements. Without scales its rows stay rows, so that one
  /// can be looked up; with them, a whole tile is one.
  static constexpr int kStoredRows = kHasGroups ? 1 : kWeightGroup;

  /// The weight's columns in so many of that matrix.
  VD_SHARED static int cols_in(unsigned stored_cols) {
    return static_cast<int>(stored_cols * (kBlockCols * kStoredRows * unsigned{sizeof(bf16)}) / kBlockBytes);
  }
  VD_SHARED static const typename Format::Scale& scale(const std::byte* block, int group, int row) {
    return reinterpret_cast<const typename Format::Scale*>(block + kCodeBytes)[group * kWeightGroup + row];
  }
};

/// The pattern in the upper half of `bits`, times 2^kShift. No subnormal comes into it: a GPU would flush
/// one, and a CPU take a hundred cycles.
template <class Format>
VD_SHARED float value_of(uint32_t bits) {
  constexpr float kLeastNormal = power_of_two(Format::kShift - 126);
  const auto raised = bit_cast<float>((bits & 0x7FFF0000U) + (Format::kShift << 23));
  return bit_cast<float>(bit_cast<uint32_t>(lesser(raised, 2 * raised - kLeastNormal)) |
                         (bits & 0x80000000U));
}

/// `last_units` is where the tile's factors begin.
VD_SHARED float row_factor(const std::byte* last_units, int row) {
  return *reinterpret_cast<const float*>(last_units + row * kUnitBytes);
}

}  // namespace formats
}  // namespace vdcores
