// A mixture of experts, routed within the run. See docs/experts.md.
#pragma once

#include <string>
#include <vector>

#include "ops/experts/gate.h"
#include "ops/linear/linear.h"

namespace vdcores {

/// One product of every expert. The weight has their rows in turn, and the bias a row for each of its tiles.
struct ExpertProduct {
  Value weight, bias;
  WeightFormat format = WeightFormat::kBf16;
};

struct ExpertOperands {
  Value x;
  Value logits;  // a column for each expert
  ExpertProduct gate_up, down;
  int chosen = 0;
  bool renormalize = true;
  float logit_scale = 1;
  experts::Gate gate;
  Norm norm;
  Value scales;  // a factor for each expert
  Value add;

  /// A word of the step table that says how many rows are not padding, or -1.
  int live_rows = -1;
  /// Optional: i32 state. Each run adds its distinct experts to the first element of one row, and 1 to the
  /// second.
  Value tally;
  int tally_row = 0;

  /// The first cores, which have no columns of the addend.
  int spare_cores = 0;
  /// Those that take part, and those that norm x, unless the schedule names some; empty for all.
  Span cores, norm_cores;
  /// Those that have nothing to do while the router runs, in rising order.
  std::vector<int> idle_cores;
  /// So many of the latest operators are put between the two products, where cores would wait for each other.
  int side_work = 0;
};

/// The operands have shapes that `graph::experts` has accepted.
Value mix_of_experts(Graph& graph, const std::string& name, const ExpertOperands& operands);

/// Whether all rows meet each chosen expert.
bool leaves_rows_unsorted(const Machine& machine, const Schedule& schedule, int rows);

/// How many distinct experts so many rows choose on average, if all are equally likely.
double distinct_if_uniform(int experts, int chosen, int rows);

}  // namespace vdcores
