// Measures the host's part of a step alone. See docs/engine.md.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "checkpoint/config.h"
#include "engine/engine_core.h"

namespace vdcores::bench {

/// The real engine and runner, which plan for the card `machine` and write every table, but run nothing.
std::unique_ptr<EngineCore> open_host_only(const ModelConfig& config, const std::string& machine,
                                           const EngineOptions& options);

/// What the process has on its heap, or 0 where the C library does not tell.
int64_t heap_bytes();

}  // namespace vdcores::bench
