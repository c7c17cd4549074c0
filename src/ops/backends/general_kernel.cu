#include "ops/backends/kernels.h"
#include "ops/general_registry.h"
#include "runtime/cuda/kernel.h"

namespace vdcores {

gpu::Kernel general_kernel() {
  return {gpu::names_of(GeneralHandlers{}),
          reinterpret_cast<const void*>(&gpu::virtual_cores<GeneralHandlers>)};
}

}  // namespace vdcores
