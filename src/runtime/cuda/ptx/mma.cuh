// Tensor cores, one warp at a time. Part of ptx.h.
#pragma once

namespace vdcores::ptx {

VD_PTX Quad load_matrices(const void* row) {
  Quad matrices;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices.x), "=r"(matrices.y), "=r"(matrices.z), "=r"(matrices.w)
               : "r"(shared_address(row))
               : "memory");
  return matrices;
}

VD_PTX Quad load_matrices_transposed(const void* row) {
  Quad matrices;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices.x), "=r"(matrices.y), "=r"(matrices.z), "=r"(matrices.w)
               : "r"(shared_address(row))
               : "memory");
  return matrices;
}

VD_PTX void multiply_add(float (&sums)[4], Quad a, uint32_t b_low, uint32_t b_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high));
}

VD_PTX uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

VD_PTX uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  uint32_t product;
#if __CUDA_ARCH__ >= 900
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
#else
  constexpr uint32_t kNegativeZeros = 0x80008000U;  // adding them changes no product, not even its sign
  product = multiply_add_pairs(a, b, kNegativeZeros);
#endif
  return product;
}

}  // namespace vdcores::ptx
