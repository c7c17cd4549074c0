#include "ops/backends/kernels.h"
#include "ops/registry.h"
#include "runtime/cuda/kernel.h"

namespace vdcores {

gpu::Kernel wide_kernel() {
  return {gpu::names_of(WideHandlers{}), reinterpret_cast<const void*>(&gpu::virtual_cores<WideHandlers>)};
}

}  // namespace vdcores
