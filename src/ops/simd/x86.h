// What x86's instruction sets share. `Set` is the one that derives from these, and keeps their code apart.
#pragma once

#include "ops/simd/target.h"

namespace vdcores::simd {

template <class Set>
struct X86 {
  static __m128i load_unit(const std::byte* unit) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(unit));
  }
  static void widen(const std::byte* unit, float* to) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                        _mm256_slli_epi32(_mm256_cvtepu16_epi32(load_unit(unit)), 16));
  }
};

}  // namespace vdcores::simd
