// Clusters of two blocks. Part of ptx.h.
#pragma once

namespace vdcores::ptx {

#if __CUDA_ARCH__ == 900  // later cards have clusters too, but no program for them pairs its loads

VD_PTX void sync_partners() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;"
      "barrier.cluster.wait.aligned;" ::
          : "memory");
}

VD_PTX void partner_arrive(Barrier* barrier) {
  asm volatile(
      "{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [remote];}"
      :
      : "r"(shared_address(barrier)), "r"(~blockIdx.x & 1)
      : "memory");
}

VD_PTX void bulk_copy_to_both(void* to, const void* from, uint32_t bytes, Barrier* barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1], %2, [%3], %4;"
      :
      : "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)), "h"(uint16_t{0b11})
      : "memory");
}

#else

VD_PTX void sync_partners() { __trap(); }
VD_PTX void partner_arrive(Barrier*) { __trap(); }
VD_PTX void bulk_copy_to_both(void*, const void*, uint32_t, Barrier*) { __trap(); }

#endif

}  // namespace vdcores::ptx
