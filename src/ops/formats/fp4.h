#pragma once

#include "ops/formats/format.h"

namespace vdcores::formats {

/// The codes of both formats below: e2m1.
struct Fp4 : Unscaled {
  static constexpr int kWords = 1, kShift = 126;
  static constexpr uint32_t kBits = 0x81C081C0, kGaps = 0x001B001B;

  VD_SHARED static uint32_t pattern(uint32_t code) { return (code & 8) << 12 | (code & 7) << 6; }

  /// Three pairs are a turn from their place. The bits of the fourth fill the gaps, and one product, in which
  /// nothing carries, moves them all: bits 3 and 4 to 6 and 7, bit 0 to 8, and bit 1 to 15.
  template <class Word>
  VD_UNPACK void unpack(const Word* words, Word (&pairs)[4]) {
    const Word word = words[0];
    pairs[0] = word & kBits;
    pairs[1] = (word >> 3 | word << 29) & kBits;
    pairs[2] = (word >> 6 | word << 26) & kBits;
    pairs[3] = (word & kGaps) * (1U << 3 | 1U << 8 | 1U << 14) & kBits;
  }

  VD_SHARED static void pack(const uint32_t (&pairs)[4], uint32_t* words) {
    words[0] =
        pairs[0] | (pairs[1] << 3 | pairs[1] >> 29) | (pairs[2] << 6 | pairs[2] >> 26) |
        ((pairs[3] >> 3 & 0x00180018U) | (pairs[3] >> 8 & 0x00010001U) | (pairs[3] >> 14 & 0x00020002U));
  }
};

/// With a power of two for each 32 columns of a row.
struct MxFp4 : Fp4 {
  static constexpr auto kName = "mxfp4";
  static constexpr int kGroupCols = 32;

  struct Scale {
    uint8_t exponent;

    static Scale of(float factor, int /*zero*/) {
      return {static_cast<uint8_t>(bit_cast<uint32_t>(factor) >> 23)};
    }
    VD_SHARED float factor() const { return bit_cast<float>(uint32_t{exponent} << 23); }
  };
};

/// With an e4m3 factor for each 16 columns of a row, under one for the row.
struct NvFp4 : Fp4 {
  static constexpr auto kName = "nvfp4";
  static constexpr int kGroupCols = 16, kLift = 118;
  static constexpr bool kHasRowFactor = true;

  /// It is never negative, so the sign's bit goes to the exponent, and no factor is subnormal.
  struct Scale {
    static constexpr uint32_t kLeast = 112 << 3;  // stands for 2^-15; a factor of 0 comes with codes of 0
    uint8_t above_least;

    static Scale of(float factor, int /*zero*/) {
      return {static_cast<uint8_t>(greater(bit_cast<uint32_t>(factor) >> 20, kLeast) - kLeast)};
    }
    VD_SHARED float factor() const { return bit_cast<float>((above_least + kLeast) << 20); }
    VD_SHARED uint32_t lifted() const { return (above_least + kLeast + (kLift << 3)) * 0x00100010U; }
  };
};

}  // namespace vdcores::formats
