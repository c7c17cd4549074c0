// Arithmetic for handlers: the GPU's fast forms there, the standard library's on the host.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/dtype.h"

namespace vdcores {

/// Stands in for minus infinity where differences are taken, since inf - inf is NaN.
constexpr float kVeryNegative = -1e30F;

VD_SHARED float exponential(float x) {
#ifdef __CUDA_ARCH__
  return __expf(x);
#else
  return std::exp(x);
#endif
}

VD_SHARED float logarithm(float x) {
#ifdef __CUDA_ARCH__
  return __logf(x);
#else
  return std::log(x);
#endif
}

VD_SHARED float quotient(float dividend, float divisor) {
#ifdef __CUDA_ARCH__
  return __fdividef(dividend, divisor);
#else
  return dividend / divisor;
#endif
}

VD_SHARED float inverse_sqrt(float x) {
#ifdef __CUDA_ARCH__
  return rsqrtf(x);
#else
  return 1 / std::sqrt(x);
#endif
}

/// What an RMS norm multiplies a row by, apart from its gain.
VD_SHARED float rms_factor(float squares, float inverse_cols, float eps) {
  return inverse_sqrt(squares * inverse_cols + eps);
}

VD_SHARED float silu(float x) { return quotient(x, 1 + exponential(-x)); }

/// GELU's approximation by tanh, where (1 + tanh(u)) / 2 is the sigmoid of 2u.
VD_SHARED float gelu_tanh(float x) {
  return quotient(x, 1 + exponential(-1.5957691F * x * (1 + 0.044715F * x * x)));
}

struct alignas(8) Rotation {
  float cos, sin;
};

/// Good to about 1e-6 for angles up to millions.
VD_SHARED Rotation rotation(float angle) {
#ifdef __CUDA_ARCH__
  // sincosf would need a stack frame, and the fast form is exact only near zero.
  constexpr float kTurnHigh = 6.2831855F, kTurnLow = -1.7484555e-7F;
  const float turns = rintf(angle * (1 / kTurnHigh));
  const float reduced = fmaf(-turns, kTurnLow, fmaf(-turns, kTurnHigh, angle));
  return {__cosf(reduced), __sinf(reduced)};
#else
  return {std::cos(angle), std::sin(angle)};
#endif
}

struct alignas(8) Pair {
  float first, second;
};

VD_SHARED Pair operator+(Pair a, Pair b) { return {a.first + b.first, a.second + b.second}; }
VD_SHARED Pair operator*(Pair a, Pair b) { return {a.first * b.first, a.second * b.second}; }
VD_SHARED Pair operator*(Pair a, float factor) { return {a.first * factor, a.second * factor}; }

/// Two bf16 in a word, `first` at the lower address.
VD_SHARED uint32_t pack_pair(float first, float second) {
#ifdef __CUDA_ARCH__
  uint32_t word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  return word;
#else
  return bf16(first).bits | uint32_t{bf16(second).bits} << 16;
#endif
}

VD_SHARED Pair unpack_pair(uint32_t word) {
  return {bit_cast<float>(word << 16), bit_cast<float>(word & 0xFFFF0000U)};
}

/// Two neighbours, the first at an even index.
VD_SHARED Pair load_pair(const bf16* at) { return unpack_pair(*reinterpret_cast<const uint32_t*>(at)); }
VD_SHARED Pair load_pair(const float* at) { return *reinterpret_cast<const Pair*>(at); }
VD_SHARED void store_pair(bf16* at, float first, float second) {
  *reinterpret_cast<uint32_t*>(at) = pack_pair(first, second);
}

}  // namespace vdcores
