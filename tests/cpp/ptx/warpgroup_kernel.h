#pragma once

#include "base/dtype.h"
#include "runtime/cuda/ptx/warpgroup.h"

namespace vdcores::ptx {

constexpr int kRows = 64;
constexpr int kDepth = 16;
constexpr int kThreads = 128;
constexpr uint32_t kTurned = 16384, kSharedBytes = 2 * kTurned;

// Small integers, so that the sums are exact in any order.
VD_SHARED float a_at(int row, int k) { return static_cast<float>((row * 7 + k * k * 3) % 67 - 33); }
VD_SHARED float b_at(int k, int column) { return static_cast<float>((column * 5 + k * k * 11) % 257 - 128); }

VD_DEVICE bf16& element(uint32_t offset) { return *reinterpret_cast<bf16*>(shared_memory() + offset); }

VD_DEVICE uint32_t a_pair(int row, int k) {
  return bf16(a_at(row, k)).bits | uint32_t{bf16(a_at(row, k + 1)).bits} << 16;
}

template <int N>
VD_DEVICE void multiply_in_each_form(float* product, uint32_t k_stride, uint32_t n_stride) {
  for (int i = thread_index(); i < N * kDepth; i += kThreads) {
    const int n = i / kDepth;
    const int k = i % kDepth;
    const uint32_t matrix = n / 8 * n_stride + k / 8 * k_stride;
    element(matrix + n % 8 * 16 + k % 8 * 2) = bf16(b_at(k, n));
    element(kTurned + matrix + k % 8 * 16 + n % 8 * 2) = bf16(b_at(k, n));
  }
  fence_async_shared();
  sync_threads(0, kThreads);

  const int row = thread_index() / 32 * 16 + thread_index() % 32 / 4;
  const int pair = thread_index() % 4 * 2;
  const Quad a{a_pair(row, pair), a_pair(row + 8, pair), a_pair(row, pair + 8), a_pair(row + 8, pair + 8)};
  float sums[N / 8][4] = {};
  warpgroup_fence(sums);
  warpgroup_begin();
  const Operand plain{shared_memory(), k_stride, n_stride};
  warpgroup_multiply_add<N, false>(sums, a, plain);
  warpgroup_multiply_add<N, true>(sums, a, {shared_memory(), k_stride, n_stride, kTurned / 16});
  warpgroup_commit();
  warpgroup_wait<0>();
  warpgroup_fence(sums);
  VD_UNROLL
  for (int i = 0; i < N / 2; ++i)
    product[(row + i / 2 % 2 * 8) * N + i / 4 * 8 + pair + i % 2] = sums[i / 4][i % 4];
}

}  // namespace vdcores::ptx
