#ifdef __x86_64__

#include "ops/simd/target.h"

VD_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#include "ops/simd/loops.h"
#include "ops/simd/x86.h"

namespace vdcores::simd {
namespace {

struct Avx512 : X86<Avx512> {
  using Floats = float __attribute__((vector_size(64)));
  using Words = uint32_t __attribute__((vector_size(64)));
  static constexpr int kAccumulators = 20, kMostRows = 5;
  static constexpr bool kMultipliesBf16 = false;

  static Words repeat(const std::byte* unit) {
    return reinterpret_cast<Words>(_mm512_maskz_broadcast_i32x4(0xFFFF, load_unit(unit)));
  }
};

}  // namespace
}  // namespace vdcores::simd
VD_END_TARGET

namespace vdcores::simd {
constinit const Kernels kAvx512 = kernels_for<Avx512>("avx512");
}  // namespace vdcores::simd

#endif
