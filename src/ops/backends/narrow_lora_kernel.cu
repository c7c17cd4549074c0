#include "ops/backends/instantiate.cuh"
#include "ops/registry.h"

namespace vdcores {

gpu::Kernel narrow_lora_kernel() { return instantiate<NarrowLoraHandlers>(); }

}  // namespace vdcores
