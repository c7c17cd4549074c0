#pragma once

#include "isa/ports.h"
#include "ops/linear/linear.h"

namespace vdcores {

/// The weight row behind a column of the result. With a gate, its partner is `kGateRun` rows on.
VD_DEVICE int weight_row_of(int col, bool gate) { return gate ? 2 * col - (col & (kGateRun - 1)) : col; }

VD_DEVICE Pair gated(Pair gates, Pair ups) { return Pair{silu(gates.first), silu(gates.second)} * ups; }

/// A pair of results from `product(col)`, the pair of weight rows `col` and `col + 1`. `bias` starts at
/// the same weight row, or is null.
template <class Product>
VD_DEVICE Pair bias_and_gate(Product product, const bf16* bias, bool gate, int col) {
  const auto biased = [&](int at) {
    return product(at) + (bias != nullptr ? load_pair(bias + at) : Pair{0, 0});
  };
  const int first = weight_row_of(col, gate);
  return gate ? gated(biased(first), biased(first + kGateRun)) : biased(first);
}

}  // namespace vdcores
