#include "ops/backends/kernels.h"
#include "ops/registry.h"
#include "runtime/cuda/kernel.h"

namespace vdcores {

gpu::Kernel wide_lora_kernel() {
  return {gpu::names_of(WideLoraHandlers{}),
          reinterpret_cast<const void*>(&gpu::virtual_cores<WideLoraHandlers>)};
}

}  // namespace vdcores
