#ifdef __x86_64__

#include "ops/simd/target.h"

VD_BEGIN_TARGET("avx2,fma,f16c")
#include "ops/simd/loops.h"
#include "ops/simd/x86.h"

namespace vdcores::simd {
namespace {

struct Avx2 : X86<Avx2> {
  using Floats = float __attribute__((vector_size(32)));
  using Words = uint32_t __attribute__((vector_size(32)));
  static constexpr int kAccumulators = 10, kMostRows = 4;
  static constexpr bool kMultipliesBf16 = false;

  static Words repeat(const std::byte* unit) {
    return reinterpret_cast<Words>(_mm256_broadcastsi128_si256(load_unit(unit)));
  }
};

}  // namespace
}  // namespace vdcores::simd
VD_END_TARGET

namespace vdcores::simd {
constinit const Kernels kAvx2 = kernels_for<Avx2>("avx2");
}  // namespace vdcores::simd

#endif
