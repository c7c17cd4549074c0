#include "runtime/cuda/roof.h"

#include "base/portable.h"

namespace vdcores::gpu {
namespace {

constexpr int kThreads = 256, kUnitsPerThread = 4;

template <class Visit>
__device__ void each_unit(size_t units, Visit visit) {
  const size_t first = blockIdx.x * size_t{kThreads * kUnitsPerThread} + threadIdx.x;
  VD_UNROLL
  for (size_t i = 0; i < kUnitsPerThread; ++i)
    if (first + i * kThreads < units) visit(first + i * kThreads);
}

__global__ void plain_read(uint4* data, size_t units) {
  uint32_t mixed = 0;
  each_unit(units, [&](size_t unit) {
    const uint4 words = __ldcs(data + unit);
    mixed ^= words.x ^ words.y ^ words.z ^ words.w;
  });
  if (mixed == 0x12345678) data->x = mixed;  // a use that the compiler cannot rule out
}

__global__ void noise(uint4* data, size_t units) {
  each_unit(units, [&](size_t unit) {
    const auto word = static_cast<uint32_t>((unit + 1) * 0x9E3779B97F4A7C15ULL >> 24);
    data[unit] = {word, word * 0x85EBCA6BU, word * 0xC2B2AE35U, word * 0x27D4EB2FU};
  });
}

unsigned blocks_for(int64_t bytes) {
  return ceil_div<int64_t>(bytes, sizeof(uint4) * kThreads * kUnitsPerThread);
}

}  // namespace

void launch_plain_read(std::byte* data, int64_t bytes, cudaStream_t stream) {
  plain_read<<<blocks_for(bytes), kThreads, 0, stream>>>(reinterpret_cast<uint4*>(data),
                                                         bytes / sizeof(uint4));
}

void launch_noise(std::byte* data, int64_t bytes, cudaStream_t stream) {
  noise<<<blocks_for(bytes), kThreads, 0, stream>>>(reinterpret_cast<uint4*>(data), bytes / sizeof(uint4));
}

}  // namespace vdcores::gpu
