// Keys and values in e4m3, unscaled. A word of such a cache has two neighbouring columns of a key and the
// same two of its value, as `formats::Fp8` packs two pairs. So a head is half as wide as in bf16, and
// `ldmatrix` hands out either operand of attention as it does there. Transposing parts a word's halves, so
// the values are the pair that is in place.
#pragma once

#include "ops/formats/fp8.h"

namespace vdcores::fp8_cache {

/// From pairs of bf16. Magnitudes above 448 become 448.
VD_SHARED uint32_t word_of(uint32_t key, uint32_t value) {
  const auto patterns = [](uint32_t pair) {
    const auto [first, second] = unpack_pair(pair);
    return formats::Fp8::nearest(first) | formats::Fp8::nearest(second) << 16;
  };
  return formats::Fp8::word_of(patterns(value), patterns(key));
}

/// Which pair of a word.
enum Part : uint8_t { kKey, kValue };

/// As patterns, which are `formats::Fp8::kShift` too small.
VD_SHARED uint32_t patterns_of(uint32_t word, Part part) {
  const uint32_t words[2] = {word, 0};
  uint32_t pairs[4];
  formats::Fp8::unpack(words, pairs);
  return part == kValue ? pairs[0] : pairs[1];
}

}  // namespace vdcores::fp8_cache
