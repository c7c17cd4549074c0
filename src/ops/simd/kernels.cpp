#include "ops/simd/kernels.h"

#include <vector>

namespace vdcores::simd {
namespace {

std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512bf16")) found.push_back(&kAvx512Bf16);
    found.push_back(&kAvx512);
  }
  // Every processor that has these has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&kAvx2);
#endif
  found.push_back(&kPortable);
  return found;
}

}  // namespace

std::span<const Kernels* const> supported_kernels() {
  static const std::vector<const Kernels*> kFound = detect();
  return kFound;
}

const Kernels& fastest_kernels() { return *supported_kernels().front(); }

}  // namespace vdcores::simd
