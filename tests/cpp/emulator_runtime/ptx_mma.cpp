// Tensor cores. In a fragment of an 8x8 matrix, lane i holds columns 2 * (i % 4) and the next of
// row i / 4, the first in the low half of the register.
#include <cstring>

#include "base/dtype.h"
#include "base/portable.h"
#include "emulator_runtime/gpu.h"
#include "runtime/cuda/ptx/ptx.h"

namespace vdcores::ptx {
namespace {

using emulator::Gpu;
using emulator::Lanes;

constexpr size_t kRowBytes = 16;

float low(uint32_t pair) { return bit_cast<float>(pair << 16); }
float high(uint32_t pair) { return bit_cast<float>(pair & 0xFFFF0000U); }

struct MatrixLoad {
  const void* row;
  Quad fragments;
};

template <bool Transposed>
Quad load_four(const char* name, const void* row) {
  Gpu& gpu = Gpu::current();
  gpu.check_shared(name, row, kRowBytes, kRowBytes);
  MatrixLoad mine{row, {}};
  gpu.meet(name, mine, [&gpu](Lanes<MatrixLoad> lanes) {
    uint16_t matrices[4][8][8];
    for (int i = 0; i < kWarpSize; ++i) std::memcpy(matrices[i / 8][i % 8], lanes[i].row, kRowBytes);
    for (int i = 0; i < kWarpSize; ++i) {
      const auto fragment = [r = i / 4, c = i % 4 * 2](const uint16_t (&m)[8][8]) {
        return Transposed ? m[c][r] | uint32_t{m[c + 1][r]} << 16 : m[r][c] | uint32_t{m[r][c + 1]} << 16;
      };
      lanes[i].fragments = {fragment(matrices[0]), fragment(matrices[1]), fragment(matrices[2]),
                            fragment(matrices[3])};
    }
    gpu.note_progress();
  });
  return mine.fragments;
}

struct Product {
  Quad a;
  uint32_t b_low, b_high;
  float* sums;
};

void multiply(Lanes<Product> lanes) {
  float a[16][16];
  float b[16][8];
  for (int i = 0; i < kWarpSize; ++i) {
    const Product& lane = lanes[i];
    const int group = i / 4;
    const int k = i % 4 * 2;
    const auto unpack = [](uint32_t pair, float& first, float& second) {
      first = low(pair);
      second = high(pair);
    };
    unpack(lane.a.x, a[group][k], a[group][k + 1]);
    unpack(lane.a.y, a[group + 8][k], a[group + 8][k + 1]);
    unpack(lane.a.z, a[group][k + 8], a[group][k + 9]);
    unpack(lane.a.w, a[group + 8][k + 8], a[group + 8][k + 9]);
    unpack(lane.b_low, b[k][group], b[k + 1][group]);
    unpack(lane.b_high, b[k + 8][group], b[k + 9][group]);
  }
  for (int group = 0; group < 8; ++group) {
    float upper[8] = {};
    float lower[8] = {};
    for (int k = 0; k < 16; ++k) {
#pragma GCC unroll 8  // keeps the sums in vector registers
      for (int n = 0; n < 8; ++n) {
        upper[n] += a[group][k] * b[k][n];
        lower[n] += a[group + 8][k] * b[k][n];
      }
    }
    for (int n = 0; n < 8; n += 2) {
      float* sums = lanes[group * 4 + n / 2].sums;
      sums[0] += upper[n];
      sums[1] += upper[n + 1];
      sums[2] += lower[n];
      sums[3] += lower[n + 1];
    }
  }
  Gpu::current().note_progress();
}

}  // namespace

Quad load_matrices(const void* row) { return load_four<false>(__func__, row); }

Quad load_matrices_transposed(const void* row) { return load_four<true>(__func__, row); }

void multiply_add(float (&sums)[4], Quad a, uint32_t b_low, uint32_t b_high) {
  Product mine{a, b_low, b_high, sums};
  Gpu::current().meet(__func__, mine, multiply);
}

uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  return bf16(low(a) * low(b) + low(c)).bits | uint32_t{bf16(high(a) * high(b) + high(c)).bits} << 16;
}

uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return bf16(low(a) * low(b)).bits | uint32_t{bf16(high(a) * high(b)).bits} << 16;
}

}  // namespace vdcores::ptx
