#ifdef __x86_64__

#include "ops/simd/target.h"

VD_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")
#include "ops/simd/loops.h"
#include "ops/simd/x86.h"

namespace vdcores::simd {
namespace {

struct Avx512Bf16 : X86<Avx512Bf16> {
  using Floats = float __attribute__((vector_size(64)));
  using Words = uint32_t __attribute__((vector_size(64)));
  static constexpr int kAccumulators = 24, kMostRows = 6;
  static constexpr bool kMultipliesBf16 = true;

  static Words repeat(const std::byte* unit) {
    return reinterpret_cast<Words>(_mm512_maskz_broadcast_i32x4(0xFFFF, load_unit(unit)));
  }
  static Floats dot(Floats sums, Words a, Words b) {
    return _mm512_dpbf16_ps(sums, reinterpret_cast<__m512bh>(a), reinterpret_cast<__m512bh>(b));
  }
};

}  // namespace
}  // namespace vdcores::simd
VD_END_TARGET

namespace vdcores::simd {
constinit const Kernels kAvx512Bf16 = kernels_for<Avx512Bf16>("avx512_bf16");
}  // namespace vdcores::simd

#endif
