#include "ops/backends/instantiate.cuh"
#include "ops/registry.h"

namespace vdcores {

gpu::Kernel narrow_kernel() { return instantiate<NarrowHandlers>(); }

}  // namespace vdcores
