#pragma once

#include <memory>

#include "engine/runner.h"
#include "runtime/backend.h"

namespace vdcores {

/// As `make_runner`, on a back end that the caller chose.
std::unique_ptr<Runner> make_runner(const ModelSource& model, const EngineOptions& options,
                                    std::unique_ptr<Backend> backend);

}  // namespace vdcores
