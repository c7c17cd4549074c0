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
};

}  // namespace

constinit const Kernels kPortable = kernels_for<Portable>("portable");

}  // namespace vdcores::simd
