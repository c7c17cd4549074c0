#include "ops/backends/instantiate.cuh"
#include "ops/general_registry.h"

namespace vdcores {

gpu::Kernel general_kernel() { return instantiate<GeneralHandlers>(); }

}  // namespace vdcores
