// One step of a model under `inspect` and `trace`. See docs/tracing.md.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "runtime/backend.h"
#include "trace/timeline.h"
#include "vdcores/engine.h"

namespace vdcores {

struct StepCase {
  std::vector<int> contexts = {128};  // of the sequences that decode a token each
  int prefill = 0;                    // if not 0, the step is a prompt of this length instead
};

struct InspectOptions {
  std::string machine = "h100";
  std::vector<int> cores = {0};  // to list; empty for all
  bool graph = false;            // lists the fused graph instead of a program
};

/// What the command `inspect` prints. Of a folder it needs only config.json.
std::string inspect_model(const std::string& model, const StepCase& step, const EngineOptions& options,
                          InspectOptions shown);

/// What the command `trace` prints and writes.
graph::Profile trace_model(const std::string& model, const StepCase& step, const EngineOptions& options,
                           PictureOptions view);

/// Compiles and verifies the step's programs for `machine`, and reads no weights. `cores` are listed.
std::string inspect_step(const ModelSource& source, const StepCase& step, const Machine& machine,
                         EngineOptions options, const std::vector<int>& cores);

/// Runs the step until the device is warm, and returns the last run. Its KV cache holds zeros.
Timeline trace_step(const ModelSource& model, const StepCase& step, std::unique_ptr<Backend> backend,
                    EngineOptions options);

}  // namespace vdcores
