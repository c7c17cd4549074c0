#include <gtest/gtest.h>

#include <cstring>
#include <random>
#include <vector>

#include "base/dtype.h"
#include "runtime/cuda/ptx/warpgroup.h"
#include "simt/kernels.h"

namespace vdcores::emulator {
namespace {

using namespace ptx;

constexpr int kDepth = 16;

/// Rows of `kDepth` small integers, whose products are exact in any order.
std::vector<bf16> random_rows(int rows, uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<bf16> values(static_cast<size_t>(rows) * kDepth);
  for (bf16& value : values) value = bf16(static_cast<float>(random() % 63) - 31);
  return values;
}

uint32_t pair_at(const std::vector<bf16>& rows, int row, int k) {
  return rows[row * kDepth + k].bits | uint32_t{rows[row * kDepth + k + 1].bits} << 16;
}

// The PTX manual's groupID, counted on from warp to warp, and twice its threadID_in_group.
int my_row() { return thread_index() / 32 * 16 + thread_index() % 32 / 4; }
int my_column() { return thread_index() % 4 * 2; }

Quad a_fragment(const std::vector<bf16>& a) {
  const int row = my_row();
  const int k = my_column();
  return {pair_at(a, row, k), pair_at(a, row + 8, k), pair_at(a, row, k + 8), pair_at(a, row + 8, k + 8)};
}

void expect_product(const float (&sums)[4], const std::vector<bf16>& a, const std::vector<bf16>& b,
                    int first_column, float times) {
  for (int i = 0; i < 4; ++i) {
    const int row = my_row() + i / 2 * 8;
    const int column = first_column + my_column() + i % 2;
    float expected = 0;
    for (int k = 0; k < kDepth; ++k) expected += a[row * kDepth + k] * b[column * kDepth + k];
    EXPECT_EQ(sums[i], times * expected) << "row " << row << ", column " << column;
  }
}

TEST(Products, MultiplyAddAccumulatesThePlainProduct) {
  const std::vector a = random_rows(16, 1);
  const std::vector b = random_rows(8, 2);
  launch({}, [&] {
    float sums[4] = {};
    for (int i = 0; i < 2; ++i) {
      multiply_add(sums, a_fragment(a), pair_at(b, my_row(), my_column()),
                   pair_at(b, my_row(), my_column() + 8));
    }
    expect_product(sums, a, b, 0, 2);
  });
}

TEST(Products, LoadMatricesGivesTheFragmentsOfAMatrixOrItsTranspose) {
  const std::vector a = random_rows(16, 3);
  launch({.shared_bytes = 1024}, [&] {
    const int lane = thread_index();
    auto* plain = shared_at<bf16[kDepth]>();
    auto* transposed = shared_at<bf16[kDepth]>(512);
    for (int i = lane; i < 256; i += kWarpSize) plain[i / 16][i % 16] = transposed[i % 16][i / 16] = a[i];
    sync_warp();
    const int row = lane % 8;
    const int lower = lane / 8 % 2 * 8;
    const int right = lane / 16 * 8;
    const Quad expected = a_fragment(a);
    for (const Quad loaded : {load_matrices(&plain[lower + row][right]),
                              load_matrices_transposed(&transposed[right + row][lower])}) {
      EXPECT_EQ(std::memcmp(&loaded, &expected, sizeof(Quad)), 0) << "lane " << lane;
    }
  });
}

template <int N>
void check_warpgroup_product(uint32_t k_stride, uint32_t n_stride) {
  const std::vector a = random_rows(64, 4);
  const std::vector b = random_rows(N, 5);
  constexpr uint32_t kTurned = 16384;
  launch({.threads = 128, .shared_bytes = 2 * kTurned}, [&] {
    for (int i = thread_index(); i < N * kDepth; i += 128) {
      const int n = i / kDepth;
      const int k = i % kDepth;
      const uint32_t matrix = n / 8 * n_stride + k / 8 * k_stride;
      *shared_at<bf16>(matrix + n % 8 * 16 + k % 8 * 2) = b[i];
      *shared_at<bf16>(kTurned + matrix + k % 8 * 16 + n % 8 * 2) = b[i];
    }
    fence_async_shared();
    sync_threads(0, 128);
    const Operand plain{shared_memory(), k_stride, n_stride};
    float sums[N / 8][4] = {};
    warpgroup_fence(sums);
    warpgroup_begin();
    warpgroup_multiply_add<N, false>(sums, a_fragment(a), plain);
    warpgroup_multiply_add<N, true>(sums, a_fragment(a), {shared_memory(), k_stride, n_stride, kTurned / 16});
    warpgroup_commit();
    warpgroup_wait<0>();
    warpgroup_fence(sums);
    for (int tile = 0; tile < N / 8; ++tile) expect_product(sums[tile], a, b, tile * 8, 2);
  });
}

TEST(Products, TheWarpgroupProductIsThePlainProduct) {
  check_warpgroup_product<16>(128, 256);
  check_warpgroup_product<32>(512, 128);
  check_warpgroup_product<64>(144, 1024);
  check_warpgroup_product<128>(128, 512);
  check_warpgroup_product<256>(4096, 128);
}

TEST(Products, PairsRoundToNearestEven) {
  const auto pair = [](float low, float high) { return bf16(low).bits | uint32_t{bf16(high).bits} << 16; };
  EXPECT_EQ(multiply_pairs(pair(-2, 7), pair(1.5F, 37)), pair(-3, 260));
}

}  // namespace
}  // namespace vdcores::emulator
