#include "ops/backends/kernels.h"
#include "ops/registry.h"
#include "runtime/cuda/kernel.h"

namespace vdcores {

gpu::Kernel narrow_lora_kernel() {
  return {gpu::names_of(NarrowLoraHandlers{}),
          reinterpret_cast<const void*>(&gpu::virtual_cores<NarrowLoraHandlers>)};
}

}  // namespace vdcores
