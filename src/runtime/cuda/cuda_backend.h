#pragma once

#include <memory>
#include <string>
#include <vector>

#include "isa/signature.h"
#include "runtime/backend.h"

namespace vdcores::gpu {

/// One instantiation of the persistent kernel.
struct Kernel {
  Backend::HandlerSet handlers;
  const void* function = nullptr;
  const void* untraced = function;  // may be compiled without the stamps
};

template <class... Handler>
Backend::HandlerSet names_of(TypeList<Handler...> /*handlers*/) {
  return {handler_name<Handler>()...};
}

/// A program runs in the first of `kernels` that has all its handlers. Throws `InputError` with the
/// cause and its remedy if the device cannot be used.
std::unique_ptr<Backend> make_backend(std::vector<Kernel> kernels, int device);

}  // namespace vdcores::gpu
