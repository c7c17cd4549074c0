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
  template <class Floats>
  static Floats halves_of(Floats a, Floats b) {
    if constexpr (sizeof(Floats) == sizeof(__m256)) {
      return _mm256_blend_ps(a, b, 0xF0);
    } else {
      return _mm512_mask_blend_ps(0xFF00, a, b);
    }
  }
  template <class Words>
  static Words dot_i16(Words a, Words b) {
    if constexpr (sizeof(Words) == sizeof(__m256i)) {
      return reinterpret_cast<Words>(
          _mm256_madd_epi16(reinterpret_cast<__m256i>(a), reinterpret_cast<__m256i>(b)));
    } else {
      return reinterpret_cast<Words>(
          _mm512_madd_epi16(reinterpret_cast<__m512i>(a), reinterpret_cast<__m512i>(b)));
    }
  }
  template <class Words>
  static Words doubled_e2m1(Words patterns) {
    constexpr int64_t kSizes = 0x0C08060403020100;
    const Words codes = patterns >> 6 & 0x00070007U;
    if constexpr (sizeof(Words) == sizeof(__m256i)) {
      const __m256i sizes = _mm256_shuffle_epi8(_mm256_set1_epi64x(kSizes), reinterpret_cast<__m256i>(codes));
      return reinterpret_cast<Words>(_mm256_sign_epi16(sizes, reinterpret_cast<__m256i>(patterns)));
    } else {
      const __m512i sizes = _mm512_shuffle_epi8(_mm512_set1_epi64(kSizes), reinterpret_cast<__m512i>(codes));
      const __mmask32 is_negative = _mm512_movepi16_mask(reinterpret_cast<__m512i>(patterns));
      return reinterpret_cast<Words>(_mm512_mask_sub_epi16(sizes, is_negative, __m512i{}, sizes));
    }
  }
  template <class Words, class Floats>
  static void widen_f16(Words halves, Floats (&to)[2]) {
    if constexpr (sizeof(Words) == sizeof(__m256i)) {
      const auto all = reinterpret_cast<__m256i>(halves);
      to[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(all));
      to[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(all, 1));
    } else {
      const auto low = __builtin_shufflevector(halves, halves, 0, 1, 2, 3, 4, 5, 6, 7),
                 high = __builtin_shufflevector(halves, halves, 8, 9, 10, 11, 12, 13, 14, 15);
      to[0] = _mm512_maskz_cvtph_ps(0xFFFF, reinterpret_cast<__m256i>(low));
      to[1] = _mm512_maskz_cvtph_ps(0xFFFF, reinterpret_cast<__m256i>(high));
    }
  }
};

}  // namespace vdcores::simd
