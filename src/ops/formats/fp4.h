#pragma once

#include "ops/formats/format.h"

namespace vdcores::formats {

/// The codes of both formats below: e2m1.
struct Fp4 : Unscaled {
  static constexpr int kWords = 1, kShift = 126;
  static constexpr uint32_t kBits = 0x81C081C0, kSigns = 0x80008000, kExponents = 0x01800180,
                            kMantissas = 0x00400040;

  VD_SHARED static uint32_t pattern(uint32_t code) { return (code & 8) << 12 | (code & 7) << 6; }

  /// Three pairs are a shift from their place, and the bits of the fourth fill the gaps.
  template <class Word>
  VD_UNPACK void unpack(const Word* words, Word (&pairs)[4]) {
    const Word word = words[0];
    pairs[0] = word & kBits;
    pairs[1] = word << 3 & kBits;
    pairs[2] = word << 6 & kBits;
    pairs[3] = (word << 1 & kSigns) | (word >> 3 & kExponents) | (word >> 7 & kMantissas);
  }

  VD_SHARED static void pack(const uint32_t (&pairs)[4], uint32_t* words) {
    words[0] = pairs[0] | pairs[1] >> 3 | pairs[2] >> 6 | (pairs[3] & kSigns) >> 1 |
               (pairs[3] & kExponents) << 3 | (pairs[3] & kMantissas) << 7;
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
  static constexpr int kGroupCols = 16;
  static constexpr bool kHasRowFactor = true;

  /// It is never negative, so the sign's bit goes to the exponent, and no factor is subnormal.
  struct Scale {
    static constexpr uint32_t kLeast = 112 << 3;  // stands for 2^-15; a factor of 0 comes with codes of 0
    uint8_t above_least;

    static Scale of(float factor, int /*zero*/) {
      return {static_cast<uint8_t>(greater(bit_cast<uint32_t>(factor) >> 20, kLeast) - kLeast)};
    }
    VD_SHARED float factor() const { return bit_cast<float>((above_least + kLeast) << 20); }
  };
};

}  // namespace vdcores::formats
