// Kernels that measure how fast memory can be read. A thread takes four units, a block's width apart.
#pragma once

#include "base/portable.h"

namespace vdcores::gpu {

constexpr int kRoofThreads = 256, kRoofUnitsPerThread = 4;

#if !VD_HOST

template <class Visit>
VD_DEVICE void each_unit(size_t units, Visit visit) {
  const size_t first = blockIdx.x * size_t{kRoofThreads * kRoofUnitsPerThread} + threadIdx.x;
  VD_UNROLL
  for (size_t i = 0; i < kRoofUnitsPerThread; ++i)
    if (first + i * kRoofThreads < units) visit(first + i * kRoofThreads);
}

/// Only reads, with nothing to wait for.
extern "C" __global__ void plain_read(uint4* data, size_t units) {
  unsigned mixed = 0;
  each_unit(units, [&](size_t unit) {
    const uint4 words = __ldcs(data + unit);
    mixed ^= words.x ^ words.y ^ words.z ^ words.w;
  });
  if (mixed == 0x12345678) data->x = mixed;  // a use that the compiler cannot rule out
}

/// Zeros would be read a little faster than weights.
extern "C" __global__ void noise(uint4* data, size_t units) {
  each_unit(units, [&](size_t unit) {
    const auto word = static_cast<unsigned>((unit + 1) * 0x9E3779B97F4A7C15ULL >> 24);
    data[unit] = {word, word * 0x85EBCA6BU, word * 0xC2B2AE35U, word * 0x27D4EB2FU};
  });
}

#endif

}  // namespace vdcores::gpu
