// Vectors of 16 bytes, which the compiler maps to NEON, SSE2 or whatever the processor has.
#include "ops/simd/loops.h"

namespace vdcores::simd {
namespace {

struct Portable {
  using Floats = float __attribute__((vector_size(16)));
  using Words = uint32_t __attribute__((vector_size(16)));
#ifdef __aarch64__
  static constexpr int kAccumulators = 16, kMostRows = 4;
#else
  static constexpr int kAccumulators = 8, kMostRows = 4;
#endif
  static constexpr bool kMultipliesBf16 = false;

  static Words repeat(const std::byte* unit) {
    Words words;
    std::memcpy(&words, unit, sizeof words);
    return words;
  }
  static void widen(const std::byte* unit, float* to) {
    const Words even = repeat(unit) << 16, odd = repeat(unit) & 0xFFFF0000U;
    const Words halves[] = {__builtin_shufflevector(even, odd, 0, 4, 1, 5),
                            __builtin_shufflevector(even, odd, 2, 6, 3, 7)};
    std::memcpy(to, halves, sizeof halves);
  }
  static Words doubled_e2m1(Words patterns) {
    using Shorts = int16_t __attribute__((vector_size(16)));
    const auto bits = reinterpret_cast<Shorts>(patterns);
    // The steps between codes double at 4, and again at 6.
    const Shorts codes = bits >> 6 & 7, sizes = codes - (codes > 4) - (codes > 5) - 3 * (codes > 6);
    return reinterpret_cast<Words>(bits < 0 ? -sizes : sizes);
  }
#ifdef __aarch64__
  static Words dot_i16(Words a, Words b) {
    const auto left = reinterpret_cast<int16x8_t>(a), right = reinterpret_cast<int16x8_t>(b);
    return reinterpret_cast<Words>(
        vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right)));
  }
  static void widen_f16(Words halves, Floats (&to)[2]) {
    const auto all = reinterpret_cast<float16x8_t>(halves);
    to[0] = reinterpret_cast<Floats>(vcvt_f32_f16(vget_low_f16(all)));
    to[1] = reinterpret_cast<Floats>(vcvt_high_f32_f16(all));
  }
#else
  static Words dot_i16(Words a, Words b) {
    using Ints = int32_t __attribute__((vector_size(16)));
    const auto upper = [](Words pairs) {
      return reinterpret_cast<Words>(reinterpret_cast<Ints>(pairs) >> 16);
    };
    return upper(a << 16) * upper(b << 16) + upper(a) * upper(b);
  }
  static void widen_f16(Words halves, Floats (&to)[2]) {
    const Floats even = finite_f16(halves << 16), odd = finite_f16(halves);
    to[0] = __builtin_shufflevector(even, odd, 0, 4, 1, 5);
    to[1] = __builtin_shufflevector(even, odd, 2, 6, 3, 7);
  }
  /// Of the upper halves, and with no subnormal float on the way; see `formats::value_of`.
  static Floats finite_f16(Words bits) {
    const auto raised = reinterpret_cast<Floats>(((bits & 0x7FFF0000U) >> 3) + ((127U - 15U) << 23));
    const Floats lowered = 2 * raised - 0x1p-14F;
    return reinterpret_cast<Floats>(reinterpret_cast<Words>(raised < lowered ? raised : lowered) |
                                    (bits & 0x80000000U));
  }
#endif
};

}  // namespace

constinit const Kernels kPortable = kernels_for<Portable>("portable");

}  // namespace vdcores::simd
