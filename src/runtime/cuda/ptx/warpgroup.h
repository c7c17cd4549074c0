// A matrix product by a warpgroup: four consecutive warps, the first a multiple of four. It is
// `wgmma` on sm_90a, and `mma` on other cards and in the emulator. All four warps call, in order:
//
//   warpgroup_fence(sums);
//   warpgroup_begin();
//   warpgroup_multiply_add<N, Turned>(sums, a, b);  // any number
//   warpgroup_commit();
//   warpgroup_wait<0>();  // only now may `sums` be read, and `a` and `b` overwritten
//   warpgroup_fence(sums);
//
// `wgmma` reads shared memory as bulk copies write it, through the asynchronous proxy: where an
// operand was written in any other way, `fence_async_shared` must come between the writes and the product.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/portable.h"
#include "runtime/cuda/ptx/ptx.h"

namespace vdcores::ptx {

template <int N>
concept WarpgroupWidth = N == 16 || N == 32 || N == 64 || N == 128 || N == 256;

/// Rows of 16 values of k in shared memory, as matrices of 128 contiguous bytes: 8 rows of 8 values. The
/// upper half of k lies `k_stride_bytes` on, and the next 8 rows `row_stride_bytes` on. The address and
/// both strides are multiples of 16.
struct Operand {
  const void* data;
  uint32_t k_stride_bytes, row_stride_bytes;
  uint32_t units_on = 0;  // of 16 bytes, from `data`; in a loop, cheaper to change than that
};

/// sums += a times the transpose of b, where a has 64 rows and b has N. Each warp has 16 of a's rows in
/// registers. They and `sums[i]` (columns 8i to 8i + 7) are laid out as for `multiply_add`. b starts `step`
/// times 16 values of k on. With `Turned`, each 128 bytes of b are 8 values of k of 8 rows each.
template <int N, bool Turned>
  requires WarpgroupWidth<N>
VD_DEVICE void warpgroup_multiply_add(float (&sums)[N / 8][4], Quad a, Operand b, uint32_t step = 0);

/// Stores four matrices of bf16, which the warp holds as `load_matrices` gives them, each transposed. Row i %
/// 8 of matrix i / 8 is then `rows[i]`, in shared memory.
VD_DEVICE void store_matrices_transposed(Quad* rows, Quad matrices) {
  const auto lane = static_cast<uint32_t>(thread_index()) % kWarpSize;
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(shared_address(rows + lane)), "r"(matrices.x), "r"(matrices.y), "r"(matrices.z),
                 "r"(matrices.w)
               : "memory");
#else
  const uint32_t pairs[] = {matrices.x, matrices.y, matrices.z, matrices.w};
  auto* mine = reinterpret_cast<std::byte*>(rows + lane % 4 * 2) + lane / 4 * sizeof(uint16_t);
  VD_UNROLL
  for (uint32_t i = 0; i < 8; ++i)
    *reinterpret_cast<uint16_t*>(mine + (i / 2 * 8 + i % 2) * sizeof(Quad)) = pairs[i / 2] >> i % 2 * 16;
#endif
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/// Whether operands are read through the asynchronous proxy, so that a bulk copy may follow unfenced.
constexpr bool kWarpgroupsReadAsync = true;
/// If not, every thread has 168.
constexpr bool kWarpgroupsPassRegisters = true;

/// Sets the registers of each of this warpgroup's threads. Taking waits for others to give.
template <int Registers>
VD_DEVICE void warpgroup_take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
VD_DEVICE void warpgroup_give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

/// Two warpgroups order their products by these, on a named barrier for each. They order no memory.
VD_DEVICE void warpgroup_await_turn(int barrier) {
  asm volatile("bar.sync %0, 256;" ::"r"(barrier) : "memory");
}
VD_DEVICE void warpgroup_give_turn(int barrier) {
  asm volatile("bar.arrive %0, 256;" ::"r"(barrier) : "memory");
}

/// Orders earlier register accesses before the products that follow.
VD_DEVICE void warpgroup_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

/// Closes a group of products.
VD_DEVICE void warpgroup_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits for all groups but the latest `Pending`.
template <int Pending>
VD_DEVICE void warpgroup_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from moving a use of `sums` across this point. It emits no instruction.
template <int Tiles>
VD_DEVICE void warpgroup_fence(float (&sums)[Tiles][4]) {
  VD_UNROLL
  for (int i = 0; i < Tiles * 4; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

/// Fields count 16-byte units. For a K-major operand without swizzle, the "leading dimension" offset
/// (bit 16) steps along k, and the "stride dimension" offset (bit 32) along the rows.
VD_DEVICE uint64_t matrix_descriptor(Operand operand, uint32_t step) {
  const uint32_t address = shared_address(operand.data) >> 4 & 0x3FFFU,
                 k_stride = operand.k_stride_bytes >> 4;
  // In an expression, the compiler would carry from the lower word to the upper.
  uint64_t descriptor;
  asm("mov.b64 %0, {%1, %2};"
      : "=l"(descriptor)
      : "r"(address + (k_stride << 16) + operand.units_on + 2 * step * k_stride),
        "r"(operand.row_stride_bytes >> 4));
  return descriptor;
}

// VD_SUMS_N applies F to 1 ... N / 2 - 1: the numbers of all the sums but the first.
// clang-format off
#define VD_TEN(F, t) F(t##0) F(t##1) F(t##2) F(t##3) F(t##4) F(t##5) F(t##6) F(t##7) F(t##8) F(t##9)
#define VD_SUMS_16(F) F(1) F(2) F(3) F(4) F(5) F(6) F(7)
#define VD_SUMS_32(F) VD_SUMS_16(F) F(8) F(9) F(10) F(11) F(12) F(13) F(14) F(15)
#define VD_SUMS_64(F) VD_SUMS_32(F) F(16) F(17) F(18) F(19) VD_TEN(F, 2) F(30) F(31)
#define VD_SUMS_128(F) VD_SUMS_64(F) F(32) F(33) F(34) F(35) F(36) F(37) F(38) F(39) \
  VD_TEN(F, 4) VD_TEN(F, 5) F(60) F(61) F(62) F(63)
#define VD_SUMS_256(F) VD_SUMS_128(F) F(64) F(65) F(66) F(67) F(68) F(69) VD_TEN(F, 7) VD_TEN(F, 8) \
  VD_TEN(F, 9) VD_TEN(F, 10) VD_TEN(F, 11) F(120) F(121) F(122) F(123) F(124) F(125) F(126) F(127)
#define VD_SUM_NAME(i) ", %" #i
#define VD_SUM_OPERAND(i) , "+f"(sums[(i) / 4][(i) % 4])
// After a and b come: add to the sums, negate neither, and whether those in shared memory are turned.
#define VD_WGMMA(n, a_and_b, turned, ...)                                       \
  if constexpr (N == (n))                                                       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 "    \
                 "{%0" VD_SUMS_##n(VD_SUM_NAME) "}, " a_and_b ", 1, 1, 1, " turned ";" \
                 : "+f"(sums[0][0]) VD_SUMS_##n(VD_SUM_OPERAND) : __VA_ARGS__ : "memory")
#define VD_FROM_REGISTERS(n, a_and_b, turned) \
  VD_WGMMA(n, a_and_b, turned, "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(matrix_descriptor(b, step)), \
           "n"(Turned ? 1 : 0))
// clang-format on

template <int N, bool Turned>
  requires WarpgroupWidth<N>
VD_DEVICE void warpgroup_multiply_add(float (&sums)[N / 8][4], Quad a, Operand b, uint32_t step) {
  VD_FROM_REGISTERS(16, "{%8, %9, %10, %11}, %12", "%13");
  VD_FROM_REGISTERS(32, "{%16, %17, %18, %19}, %20", "%21");
  VD_FROM_REGISTERS(64, "{%32, %33, %34, %35}, %36", "%37");
  VD_FROM_REGISTERS(128, "{%64, %65, %66, %67}, %68", "%69");
  VD_FROM_REGISTERS(256, "{%128, %129, %130, %131}, %132", "%133");
}

#undef VD_TEN
#undef VD_SUMS_16
#undef VD_SUMS_32
#undef VD_SUMS_64
#undef VD_SUMS_128
#undef VD_SUMS_256
#undef VD_SUM_NAME
#undef VD_SUM_OPERAND
#undef VD_WGMMA
#undef VD_FROM_REGISTERS

#else  // Each product is complete when it returns, so there is nothing to order.

constexpr bool kWarpgroupsReadAsync = false;
constexpr bool kWarpgroupsPassRegisters = false;

template <int Registers>
VD_DEVICE void warpgroup_take_registers() {}
template <int Registers>
VD_DEVICE void warpgroup_give_registers() {}
VD_DEVICE void warpgroup_await_turn(int /*barrier*/) {}
VD_DEVICE void warpgroup_give_turn(int /*barrier*/) {}
VD_DEVICE void warpgroup_begin() {}
VD_DEVICE void warpgroup_commit() {}
template <int Pending>
VD_DEVICE void warpgroup_wait() {}
template <int Tiles>
VD_DEVICE void warpgroup_fence(float (& /*sums*/)[Tiles][4]) {}

/// The address that this lane gives `load_matrices` for a matrix of an operand.
VD_DEVICE const void* matrix_row(Operand from, uint32_t eight, uint32_t k_eight) {
  const uint32_t offset = eight * from.row_stride_bytes + k_eight * from.k_stride_bytes + from.units_on * 16;
  return static_cast<const std::byte*>(from.data) + (offset + static_cast<uint32_t>(thread_index()) % 8 * 16);
}

template <int N, bool Turned>
  requires WarpgroupWidth<N>
VD_DEVICE void warpgroup_multiply_add(float (&sums)[N / 8][4], Quad a, Operand b, uint32_t step) {
  const uint32_t lane = static_cast<uint32_t>(thread_index()) % kWarpSize;
  VD_UNROLL
  for (uint32_t tile = 0; tile < N / 8; tile += 2) {
    const void* row = matrix_row(b, tile + lane / 16, 2 * step + lane / 8 % 2);
    const Quad two_tiles = Turned ? load_matrices_transposed(row) : load_matrices(row);
    multiply_add(sums[tile], a, two_tiles.x, two_tiles.y);
    multiply_add(sums[tile + 1], a, two_tiles.z, two_tiles.w);
  }
}

#endif

}  // namespace vdcores::ptx
