#pragma once

#include <string>
#include <vector>

#include "ops/operator.h"

namespace vdcores {

/// Weights are bf16 in groups of this many rows, one tensor-core tile.
constexpr int kWeightGroup = 16;
/// A gated weight alternates this many gate rows with as many up rows, so that they share a tile.
constexpr int kGateRun = kWeightGroup / 2;
/// Up to this many rows, a product costs the arithmetic of one.
constexpr int kNarrowRows = 8;

#if VD_HOST
struct Norm {
  Value gain;
  float eps = 0;
};

/// In the order in which they apply.
struct LinearOptions {
  Norm norm;          // RMS norm of the input
  Value bias;         // one row, with a column for each row of the weight
  bool gate = false;  // silu(gate) * up, which halves the columns
  Value add;          // of the result's shape
  /// Whether sums may be rounded to bf16 on their way to the bias, which is quicker for more than eight rows.
  bool rounds_parts = false;
};

/// x times the transpose of `weight`. The columns of x are a multiple of 16.
Value linear(Graph& graph, const std::string& name, Value x, Value weight, const LinearOptions& options = {});

/// The weight tiles of each share of a narrow product. An operator that is cut in the same way reads the
/// product by local links.
std::vector<Span> narrow_shares(int weight_rows, int cores);
#endif

}  // namespace vdcores
