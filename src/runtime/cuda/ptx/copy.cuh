// Asynchronous copies. Part of ptx.h.
#pragma once

namespace vdcores::ptx {

VD_PTX uint64_t cache_policy(Eviction eviction) {
  uint64_t policy;
  if (eviction == Eviction::kFirst) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

VD_PTX void async_copy(void* to, const void* from, Eviction eviction) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(from), "l"(cache_policy(eviction))
               : "memory");
}

VD_PTX void async_copy_burst(void* to, const void* from, Eviction eviction) {
  static_assert(kBurstCopies == 4);
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;"
      "cp.async.cg.shared.global.L2::cache_hint [%0 + 512], [%1 + 512], 16, %2;"
      "cp.async.cg.shared.global.L2::cache_hint [%0 + 1024], [%1 + 1024], 16, %2;"
      "cp.async.cg.shared.global.L2::cache_hint [%0 + 1536], [%1 + 1536], 16, %2;"
      :
      : "r"(shared_address(to)), "l"(from), "l"(cache_policy(eviction))
      : "memory");
}

VD_PTX void async_copy_hold(Barrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

#if __CUDA_ARCH__ >= 900

VD_PTX void bulk_copy(void* to, const void* from, uint32_t bytes, Barrier* barrier, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      :
      : "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)),
        "l"(cache_policy(eviction))
      : "memory");
}

VD_PTX void bulk_prefetch(const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

VD_PTX void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

VD_PTX void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

#else  // No bulk copies, and so no second proxy to order against.

VD_PTX void bulk_copy(void*, const void*, uint32_t, Barrier*, Eviction) { __trap(); }
VD_PTX void bulk_prefetch(const void*, uint32_t) { __trap(); }
VD_PTX void fence_async_shared() {}
VD_PTX void fence_async_global() {}

#endif

}  // namespace vdcores::ptx
