#pragma once

#include "ops/formats/format.h"

namespace vdcores::formats {

/// Codes from 0 to 15, with a factor and a zero point for each `Cols` columns of a row.
template <int Cols>
struct Int4 : Unscaled {
  static constexpr auto kName = Cols == 128 ? "int4" : "int4_by_32";
  static constexpr int kWords = 1, kGroupCols = Cols;
  static constexpr bool kHasZero = true;

  /// 128 more than the code, which bf16 holds in its lowest bits.
  VD_SHARED static uint32_t pattern(uint32_t code) { return 0x4300 | code; }

  /// A float whose last five bits are the zero point. The rest are enough for any f16 or bf16 factor.
  struct Scale {
    uint32_t bits;

    static Scale of(float factor, int zero) { return {((bit_cast<uint32_t>(factor) + 16) & ~31U) | zero}; }
    VD_SHARED float factor() const { return bit_cast<float>(bits & ~31U); }
    VD_SHARED float zero() const { return bit_cast<float>(pattern(bits & 31) << 16); }
  };

  template <class Word>
  VD_UNPACK void unpack(const Word* words, Word (&pairs)[4]) {
    VD_UNROLL
    for (int i = 0; i < 4; ++i) {
#if VD_HOST
      pairs[i] = (words[0] >> 4 * i & 0x000F000FU) | 0x43004300U;
#else  // The compiler would take two instructions for the two constants.
      asm("lop3.b32 %0, %1, 0x000F000F, 0x43004300, 0xEA;" : "=r"(pairs[i]) : "r"(words[0] >> 4 * i));
#endif
    }
  }

  VD_SHARED static void pack(const uint32_t (&pairs)[4], uint32_t* words) {
    words[0] = 0;
    for (int i = 0; i < 4; ++i) words[0] |= (pairs[i] & 0x000F000FU) << 4 * i;
  }
};

}  // namespace vdcores::formats
