#include "ops/backends/kernels.h"
#include "ops/registry.h"
#include "runtime/cuda/kernel.h"

namespace vdcores {

gpu::Kernel narrow_kernel() {
  return {gpu::names_of(NarrowHandlers{}),
          reinterpret_cast<const void*>(&gpu::virtual_cores<NarrowHandlers>)};
}

}  // namespace vdcores
