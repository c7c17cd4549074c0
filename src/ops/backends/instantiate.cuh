#pragma once

#include "ops/backends/kernels.h"
#include "runtime/cuda/kernel.h"

namespace vdcores {

/// Compiles the persistent kernel for these handlers, with stamps and without.
template <class Handlers>
gpu::Kernel instantiate() {
  return {gpu::names_of(Handlers{}), reinterpret_cast<const void*>(&gpu::virtual_cores<Handlers>),
          reinterpret_cast<const void*>(&gpu::virtual_cores<Handlers, false>)};
}

}  // namespace vdcores
