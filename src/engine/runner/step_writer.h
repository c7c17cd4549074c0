#pragma once

#include <span>
#include <vector>

#include "engine/runner.h"
#include "engine/runner/step_programs.h"
#include "graph/step_table.h"

namespace vdcores {

/// Turns a step into the programs that run it and their tables.
class StepWriter {
 public:
  /// Checks the step: the verifier cannot see what a table points at.
  StepWriter(const ProgramFacts& facts, const Step& step, bool is_gpu);

  int samples() const { return static_cast<int>(sampled_rows_.size()); }

  /// `Stage::kWhole` or `Stage::kLayers`.
  const ProgramKey& layers_key() const { return layers_key_; }
  void write_layers(const StepFormat& format, StepTable& table);

  bool needs_head() const { return layers_key_.stage == Stage::kLayers && samples() > 0; }
  ProgramKey head_key() const;
  void write_head(const StepFormat& format, StepTable& table) const;

 private:
  const Step& step_;
  bool is_gpu_;
  ProgramKey layers_key_;
  std::vector<AttentionSequence> sequences_;  // with those that pad a decode step
  std::vector<int> sampled_rows_;
};

}  // namespace vdcores
