#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "engine/runner.h"
#include "engine/runner/adapter_slots.h"
#include "engine/runner/row_writer.h"
#include "engine/runner/step_programs.h"
#include "graph/step_table.h"

namespace vdcores {

/// Whether the model's attention over these is worth cutting into pieces, which must then be merged.
bool should_split(const ProgramFacts& facts, std::span<const AttentionSequence> sequences);

/// Turns a step into the programs that run it and their tables.
class StepWriter {
 public:
  /// Checks the step: the verifier cannot see what a table points at. Only a step with adapters needs
  /// `adapters`.
  StepWriter(const ProgramFacts& facts, const Step& step, bool is_gpu,
             const AdapterSlots* adapters = nullptr);

  int samples() const { return static_cast<int>(sampled_rows_.size()); }

  /// `Stage::kWhole` or `Stage::kLayers`.
  const ProgramKey& layers_key() const { return layers_key_; }
  void write_layers(const StepFormat& format, StepTable& table);
  /// After that. Adds the table to `patched`, and returns what `PatchedTables::add` does.
  int patch_layers(const StepFormat& format, StepTable& table, PatchedTables& patched) const;

  bool needs_head() const { return layers_key_.stage == Stage::kLayers && samples() > 0; }
  ProgramKey head_key() const;
  void write_head(const StepFormat& format, StepTable& table) const;

 private:
  void add_adapter(const AdapterSlots* adapters, int slot, Span rows);

  const Step& step_;
  RowWriter rows_;
  bool is_gpu_;
  ProgramKey layers_key_;
  std::vector<int> sampled_rows_;
  std::map<std::string, std::vector<Span>> lora_tiles_;  // by kind of projection, then by row
};

}  // namespace vdcores
