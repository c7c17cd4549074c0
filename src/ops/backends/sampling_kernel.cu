#include "ops/backends/kernels.h"
#include "ops/registry.h"
#include "runtime/cuda/kernel.h"

namespace vdcores {

gpu::Kernel sampling_kernel() {
  return {gpu::names_of(SamplingHandlers{}),
          reinterpret_cast<const void*>(&gpu::virtual_cores<SamplingHandlers>)};
}

}  // namespace vdcores
