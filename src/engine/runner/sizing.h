// Turns options of 0 into sizes that suit the model and the device.
#pragma once

#include "checkpoint/config.h"
#include "engine/runner.h"
#include "runtime/backend.h"

namespace vdcores {

/// All but the KV pool, which needs to know what memory the weights leave.
RunnerLimits choose_step_limits(const ModelConfig& config, const EngineOptions& options, bool is_gpu);

/// Sets `pages` and `max_idle_pages`, once the weights are on the device.
void choose_pool_size(const ModelConfig& config, const EngineOptions& options, const Backend& backend,
                      RunnerLimits& limits);

/// Of one token, in all layers.
int64_t kv_bytes_per_token(const ModelConfig& config);

/// For the CPU back end.
int choose_threads(const ModelConfig& config, const EngineOptions& options);

}  // namespace vdcores
