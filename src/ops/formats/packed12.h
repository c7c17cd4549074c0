#pragma once

#include "ops/formats/format.h"

namespace vdcores::formats {

/// bf16 with four bits of its exponent, under a power of two for each row. Only weights some 2^14 times
/// smaller than the largest of their row lose low bits.
struct Packed12 : Unscaled {
  static constexpr auto kName = "packed12";
  static constexpr int kWords = 3, kShift = 120;
  static constexpr bool kHasRowFactor = true;
  static constexpr uint32_t kHighBits = 0x87878787;  // of a pattern's high byte: the sign, and three more

  /// Two words have the low bytes. The third has the high ones, those of the second turned by a nibble.
  template <class Word>
  VD_UNPACK void unpack(const Word* words, Word (&pairs)[4]) {
    weave(words[0], words[2] & kHighBits, pairs);
    weave(words[1], (words[2] << 4 | words[2] >> 28) & kHighBits, pairs + 2);
  }

  VD_SHARED static void pack(const uint32_t (&pairs)[4], uint32_t* words) {
    const auto bytes = [&](int first, int shift) {
      return (pairs[first] >> shift & 0x00FF00FFU) | (pairs[first + 1] >> shift & 0x00FF00FFU) << 8;
    };
    words[0] = bytes(0, 0);
    words[1] = bytes(2, 0);
    words[2] = bytes(0, 8) | bytes(2, 8) >> 4 | bytes(2, 8) << 28;
  }

 private:
  /// The even bytes of both make one pair, and the odd bytes another.
  template <class Word>
  VD_UNPACK void weave(const Word& low, const Word& high, Word* pairs) {
#if VD_HOST
    pairs[0] = (low & 0x00FF00FFU) | (high << 8 & 0xFF00FF00U);
    pairs[1] = (low >> 8 & 0x00FF00FFU) | (high & 0xFF00FF00U);
#else
    pairs[0] = __byte_perm(low, high, 0x6240);
    pairs[1] = __byte_perm(low, high, 0x7351);
#endif
  }
};

}  // namespace vdcores::formats
