// The functions that a graph can map over a matrix, and those by which it can reduce one.
#pragma once

#include <cstdint>

namespace vdcores {

enum class Function : uint8_t {
  // Of two operands.
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMaximum,
  kMinimum,
  // Of one.
  kAbs,
  kExp,
  kLog,
  kSqrt,
  kRsqrt,
  kTanh,
  kSigmoid,
  kSilu,
  kGelu,
  kRelu,
  kGeluTanh,  ///< GELU's approximation by tanh.
  // Comparisons, of two operands, which give one or zero.
  kEqual,
  kNotEqual,
  kLess,
  kLessEqual,
  kGreater,
  kGreaterEqual,
  kSoftCap,  ///< b * tanh(a / b).
};

enum class Reduction : uint8_t { kSum, kMean, kMax, kMin };

}  // namespace vdcores
