#pragma once

#include "runtime/cuda/cuda_backend.h"

namespace vdcores {

gpu::Kernel narrow_kernel();
gpu::Kernel wide_kernel();
gpu::Kernel sampling_kernel();
gpu::Kernel narrow_lora_kernel();
gpu::Kernel wide_lora_kernel();
gpu::Kernel general_kernel();

/// In the order in which they are tried.
std::vector<gpu::Kernel> built_in_kernels();

}  // namespace vdcores
