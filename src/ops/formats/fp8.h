#pragma once

#include "ops/formats/format.h"

namespace vdcores::formats {

/// e4m3, with a factor for each row.
struct Fp8 : Unscaled {
  static constexpr auto kName = "fp8";
  static constexpr int kWords = 2, kShift = 120;
  static constexpr bool kHasRowFactor = true;

  VD_SHARED static uint32_t pattern(uint32_t code) { return (code & 0x80) << 8 | (code & 0x7F) << 4; }

  /// A word has one pair in place, and another in the bits that are left.
  template <class Word>
  VD_UNPACK void unpack(const Word* words, Word (&pairs)[4]) {
    VD_UNROLL
    for (int i = 0; i < kWords; ++i) {
      pairs[2 * i] = words[i] & 0x87F087F0U;
      pairs[2 * i + 1] = (words[i] << 4 & 0x80F080F0U) | (words[i] >> 4 & 0x07000700U);
    }
  }

  VD_SHARED static void pack(const uint32_t (&pairs)[4], uint32_t* words) {
    for (int i = 0; i < kWords; ++i)
      words[i] = pairs[2 * i] | (pairs[2 * i + 1] & 0x80F080F0U) >> 4 | (pairs[2 * i + 1] & 0x07000700U) << 4;
  }
};

/// e4m3, with a factor for each 128 columns of a row.
struct Fp8Blocks : Fp8 {
  static constexpr auto kName = "fp8_blocks";
  static constexpr int kGroupCols = 128;
  static constexpr bool kHasRowFactor = false;

  struct Scale {
    float value;

    static Scale of(float factor, int /*zero*/) { return {factor}; }
    VD_SHARED float factor() const { return value; }
  };
};

}  // namespace vdcores::formats
