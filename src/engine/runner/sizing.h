// Turns options of 0 into sizes that suit the model and the device.
#pragma once

#include "checkpoint/config.h"
#include "engine/runner.h"
#include "runtime/backend.h"

namespace vdcores {

/// All but the KV pool, which needs to know what memory the weights leave.
RunnerLimits choose_step_limits(const ModelConfig& config, const EngineOptions& options, bool is_gpu);

/// The weights must take less than this, or nothing is left for the pools.
int64_t room_for_weights(const ModelConfig& config, const EngineOptions& options, const Backend& backend,
                         const RunnerLimits& limits);

/// Sets the sizes of the pools that hold `states`, once the weights are on the device. Large blocks may
/// lower a `max_sequences` that no option chose.
void choose_pool_sizes(const ModelConfig& config, const SequenceStates& states, const EngineOptions& options,
                       const Backend& backend, RunnerLimits& limits);

/// For the CPU back end.
int choose_threads(const ModelConfig& config, const EngineOptions& options);

}  // namespace vdcores
