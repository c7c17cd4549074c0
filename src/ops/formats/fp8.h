#pragma once

#include "ops/formats/format.h"

namespace vdcores::formats {

/// e4m3, with a factor for each row.
struct Fp8 : Unscaled {
  static constexpr auto kName = "fp8";
  static constexpr int kWords = 2, kShift = 120;
  static constexpr bool kHasRowFactor = true;
  static constexpr float kLargest = 448;
  static constexpr uint32_t kBits = 0x87F087F0;

  VD_SHARED static uint32_t pattern(uint32_t code) { return (code & 0x80) << 8 | (code & 0x7F) << 4; }

  /// The pattern of the nearest code, or of the even one of two.
  VD_SHARED static uint32_t nearest(float value) {
    const float size = fminf(fabsf(value), kLargest);
    const auto bits = bit_cast<uint32_t>(size);
    const uint32_t code = size < 0x1p-6F ? static_cast<uint32_t>(rintf(size * 0x1p9F))
                                         : ((bits + 0x7FFFFU + (bits >> 20 & 1)) >> 20) - (kShift << 3);
    return pattern((bit_cast<uint32_t>(value) >> 24 & 0x80U) | code);
  }

  /// A word has one pair in place. The bits that are left are so chosen that two shifts and one logical
  /// instruction give another.
  template <class Word>
  VD_UNPACK void unpack(const Word* words, Word (&pairs)[4]) {
    VD_UNROLL
    for (int i = 0; i < kWords; ++i) {
      pairs[2 * i] = words[i] & kBits;
      pairs[2 * i + 1] = (words[i] << 4 ^ words[i] >> 4) & kBits;
    }
  }

  VD_SHARED static void pack(const uint32_t (&pairs)[4], uint32_t* words) {
    for (int i = 0; i < kWords; ++i) words[i] = word_of(pairs[2 * i], pairs[2 * i + 1]);
  }

  VD_SHARED static uint32_t word_of(uint32_t in_place, uint32_t other) {
    const uint32_t wanted = other ^ in_place << 4 ^ in_place >> 4;
    // A byte's top bit comes from two free bits, one of which the byte above has settled.
    uint32_t tops = wanted & 0x80808080U;
    tops ^= tops >> 8, tops ^= tops >> 16;
    return in_place | (tops | (wanted & 0x00700070U)) >> 4 | (wanted & 0x07000700U) << 4;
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
