#pragma once

#include <memory>
#include <optional>

#include "runtime/backend.h"
#include "runtime/handlers.h"

namespace vdcores::cpu {

/// Runs any machine's programs on `threads` threads; 0 takes `default_threads()`.
std::unique_ptr<Backend> make_backend(Handlers handlers, int threads,
                                      const std::optional<Machine>& imitated = {});

}  // namespace vdcores::cpu
