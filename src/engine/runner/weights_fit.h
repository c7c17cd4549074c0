#pragma once

#include "checkpoint/checkpoint.h"
#include "engine/runner.h"
#include "models/draft_network.h"
#include "runtime/backend.h"
#include "vdcores/engine.h"

namespace vdcores {

/// Throws `InputError` with the sizes, and with the most exact format that would fit. `draft` may be null.
void refuse_unless_weights_fit(const ModelSource& source, const EngineOptions& options,
                               const ServedModel& model, const DraftNetwork* draft, const Backend& backend,
                               const RunnerLimits& limits);

}  // namespace vdcores
