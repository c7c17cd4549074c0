#pragma once

#include <cstdint>
#include <type_traits>

#include "base/portable.h"
#include "vdcores/dtype.h"

namespace vdcores {

/// The upper half of a float. Conversion rounds to nearest even, and every NaN becomes 0x7FFF.
struct bf16 {
  uint16_t bits;

  bf16() = default;
  VD_SHARED explicit bf16(float value) {
    const auto word = bit_cast<uint32_t>(value);
    const bool is_nan = (word & 0x7FFFFFFFU) > 0x7F800000U;
    bits = static_cast<uint16_t>(is_nan ? 0x7FFFU : (word + 0x7FFFU + (word >> 16 & 1U)) >> 16);
  }
  VD_SHARED operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

VD_SHARED constexpr int size_of(DType dtype) { return dtype == DType::kBf16 ? 2 : 4; }

constexpr const char* name_of(DType dtype) {
  return dtype == DType::kBf16 ? "bf16" : dtype == DType::kF32 ? "f32" : "i32";
}

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, bf16>    ? DType::kBf16
                           : std::is_same_v<T, float> ? DType::kF32
                                                      : DType::kI32;

}  // namespace vdcores
