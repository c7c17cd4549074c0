// The GPU kernels that an engine needs. They are known before its weights are read, and without the card.
#pragma once

#include <optional>
#include <vector>

#include "engine/runner/step_programs.h"
#include "runtime/cuda/host/kernel_compiler.h"
#include "vdcores/engine.h"

namespace vdcores {

/// For every step that these options allow, the slowest to compile first.
std::vector<KernelSpec> kernels_of(const ModelConfig& config, const std::shared_ptr<const ServedModel>& model,
                                   const EngineOptions& options, const Machine& machine,
                                   const DraftMethod* method);

struct KernelReport {
  KernelSpec spec;
  gpu::KernelUsage usage;
};

/// Puts them into the cache on disk, for `machine` or else for the card that `options.device` names.
std::vector<KernelReport> fill_kernel_cache(const ModelSource& model, const EngineOptions& options,
                                            const std::optional<Machine>& machine);

}  // namespace vdcores
