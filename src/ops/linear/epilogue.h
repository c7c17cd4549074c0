#pragma once

#include "isa/ports.h"
#include "ops/linear/linear.h"

namespace vdcores {

/// The weight row behind a column of the result. With a gate, its partner is `kGateRun` rows on.
VD_DEVICE int weight_row_of(int col, bool gate) { return gate ? 2 * col - (col & (kGateRun - 1)) : col; }

VD_DEVICE Pair gated(Pair gates, Pair ups) { return Pair{silu(gates.first), silu(gates.second)} * ups; }

/// A pair of results from `product(row)`, the pair of weight rows `row` and `row + 1`.
template <class Product>
VD_DEVICE Pair result_pair(Product product, bool gate, int col) {
  const int row = weight_row_of(col, gate);
  return gate ? gated(product(row), product(row + kGateRun)) : product(row);
}

}  // namespace vdcores
