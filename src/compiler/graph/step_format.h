#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "graph/step_table.h"
#include "ops/attention/plan.h"
#include "ops/lora/plan.h"
#include "ops/recurrent/plan.h"

namespace vdcores {

/// The steps that one program can run.
struct StepShape {
  int rows = 1;  // a row is a token
  AttentionMode mode = AttentionMode::kDecode;
  bool splits = false;
  int lora_depth = 0;  // see `LoraPlan`; 0 without adapters

  auto operator<=>(const StepShape&) const = default;
};

/// Where a step's facts go in its table.
struct StepFormat {
  /// Words that send a gather to the carried indices from `carried` on, which the same run writes.
  struct ComputedIndices {
    Span words;
    int carried = 0;
  };

  /// Starts a table, with the words that are the same in every step.
  void begin(StepTable& table) const;
  /// For the operators other than attention that follow sequences.
  void write_rows(std::span<const AttentionSequence> sequences, StepTable& table) const;

  TableLayout layout;
  int tokens = 0;  // the graph's index inputs, one after another
  std::map<AttentionShape, AttentionPlan> attention;
  std::map<delta::Shape, DeltaPlan> delta;
  std::map<std::string, LoraPlan> lora;  // by kind of projection
  std::vector<ComputedIndices> computed;
  int live_rows = -1;  // a word with the count of rows that are not padding, if an operator asks
  Span
      row_blocks;  // for each row, the row of state that precedes its sequence; empty unless an operator asks
  int row_records = 0;  // a `RowInSequence` for each of those
  int kept_rows = 1;    // in a block of that state, which is a ring by position
};

}  // namespace vdcores
