#pragma once

#include <functional>
#include <memory>
#include <string>

#include "runtime/backend.h"
#include "runtime/handlers.h"

namespace vdcores::gpu {

/// Throws `InputError` with the cause and its remedy if the device cannot be used.
std::unique_ptr<Backend> make_backend(Handlers handlers, int device,
                                      const std::function<void(const std::string&)>& on_notice = {});

}  // namespace vdcores::gpu
