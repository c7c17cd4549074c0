// Counter-based Gumbel noise. The token with the highest log-probability plus noise is an exact draw,
// and a token's noise depends on nothing but the key and its id.
#pragma once

#include "base/math.h"

namespace vdcores::sampling {

/// No two noises differ by this much, so a token this far below the best in log-probability never wins.
constexpr float kNoiseReach = 26;

/// A bijection in which each bit of the input flips half the output's.
VD_SHARED uint32_t scramble(uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x85EBCA6BU;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35U;
  return bits ^ bits >> 16;
}

/// Between 0 and 1, exclusive. It has all 32 bits near 0, where the winners are.
VD_SHARED float uniform(uint32_t first_key, uint32_t second_key, int token) {
  const uint32_t bits = scramble(scramble(static_cast<uint32_t>(token) ^ first_key) + second_key);
  return lesser((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
}

VD_SHARED float gumbel(float u) {
  // -log(1 - u), by its series where the subtraction would round u away.
  const float wait = u < 0x1p-5F ? u * (1 + u * (0.5F + u * (1.F / 3 + u * 0.25F))) : -logarithm(1 - u);
  return -logarithm(wait);
}

/// Above `gumbel(u)`, and takes no logarithm.
VD_SHARED float gumbel_bound(float u) {
  constexpr int kExponentOfTwo = 128;
  constexpr float kLogOfTwo = 0.6931472F;
  return static_cast<float>(kExponentOfTwo - (bit_cast<int32_t>(u) >> 23)) * kLogOfTwo;
}

}  // namespace vdcores::sampling
