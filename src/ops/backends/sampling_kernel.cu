#include "ops/backends/instantiate.cuh"
#include "ops/registry.h"

namespace vdcores {

gpu::Kernel sampling_kernel() { return instantiate<SamplingHandlers>(); }

}  // namespace vdcores
