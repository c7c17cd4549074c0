// mbarriers. Part of ptx.h.
#pragma once

namespace vdcores::ptx {

VD_PTX void barrier_init(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

VD_PTX void barrier_arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

VD_PTX void barrier_arrive_expect([[maybe_unused]] Barrier* barrier, [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
#else
  __trap();
#endif
}

VD_PTX bool barrier_test(Barrier* barrier, uint32_t parity) {
  const auto test = [&](uint32_t of) {
    uint32_t done;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(done)
                 : "r"(shared_address(barrier)), "r"(of)
                 : "memory");
    return done != 0;
  };
#if __CUDA_ARCH__ >= 900
  return test(parity);
#else
  // Unless its parity is a constant, the assembler may give a test a register for the whole kernel.
  const bool even = test(0), odd = test(1);
  return parity != 0 ? odd : even;
#endif
}

VD_PTX bool barrier_try_wait(Barrier* barrier, uint32_t parity) {
#if __CUDA_ARCH__ >= 900
  uint32_t done;
  asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(done)
               : "r"(shared_address(barrier)), "r"(parity)
               : "memory");
  return done != 0;
#else
  return barrier_test(barrier, parity);
#endif
}

}  // namespace vdcores::ptx
