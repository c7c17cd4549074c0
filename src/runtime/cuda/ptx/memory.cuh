// Loads, stores and atomics that carry a memory order. Part of ptx.h.
#pragma once

namespace vdcores::ptx {

VD_PTX uint32_t load_relaxed(const uint32_t* from) {
  uint32_t value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

VD_PTX Quad load_relaxed(const Quad* from) {
  Quad value;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(from)
               : "memory");
  return value;
}

// An older card has no fence that only acquires, and another read is quicker than a full one.
VD_PTX void acquire([[maybe_unused]] const uint32_t* word) {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.gpu;" ::: "memory");
#else
  asm volatile("{.reg .b32 value; ld.acquire.gpu.global.u32 value, [%0];}" ::"l"(word) : "memory");
#endif
}

VD_PTX void store_relaxed(uint32_t* to, uint32_t value) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

VD_PTX void add_release(uint32_t* to, uint32_t value) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

VD_PTX uint32_t compare_and_swap_relaxed(uint32_t* at, uint32_t expected, uint32_t desired) {
  uint32_t found;
  asm volatile("atom.relaxed.gpu.global.cas.b32 %0, [%1], %2, %3;"
               : "=r"(found)
               : "l"(at), "r"(expected), "r"(desired)
               : "memory");
  return found;
}

VD_PTX uint32_t load_shared_relaxed(const uint32_t* from) {
  uint32_t value;
  asm volatile("ld.relaxed.cta.shared.u32 %0, [%1];" : "=r"(value) : "r"(shared_address(from)) : "memory");
  return value;
}

VD_PTX uint32_t load_shared_acquire(const uint32_t* from) {
  uint32_t value;
  asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(value) : "r"(shared_address(from)) : "memory");
  return value;
}

VD_PTX void store_shared_relaxed(uint32_t* to, uint32_t value) {
  asm volatile("st.relaxed.cta.shared.u32 [%0], %1;" ::"r"(shared_address(to)), "r"(value) : "memory");
}

VD_PTX void store_shared_release(uint32_t* to, uint32_t value) {
  asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(shared_address(to)), "r"(value) : "memory");
}

VD_PTX void add_shared_relaxed(uint32_t* to, uint32_t value) {
  asm volatile("red.relaxed.cta.shared.add.u32 [%0], %1;" ::"r"(shared_address(to)), "r"(value) : "memory");
}

}  // namespace vdcores::ptx
