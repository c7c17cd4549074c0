#include "ops/backends/instantiate.cuh"
#include "ops/registry.h"

namespace vdcores {

gpu::Kernel wide_kernel() { return instantiate<WideHandlers>(); }

}  // namespace vdcores
