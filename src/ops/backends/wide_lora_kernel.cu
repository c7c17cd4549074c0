#include "ops/backends/instantiate.cuh"
#include "ops/registry.h"

namespace vdcores {

gpu::Kernel wide_lora_kernel() { return instantiate<WideLoraHandlers>(); }

}  // namespace vdcores
