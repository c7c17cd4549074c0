#pragma once

#include "isa/ports.h"
#include "ops/linear/linear.h"

namespace vdcores {

/// A pair of results from `product(col)`, the pair of weight rows `col` and `col + 1`. `bias` starts at
/// the same weight row, or is null.
template <class Product>
VD_DEVICE Pair bias_and_gate(Product product, const bf16* bias, bool gate, int col) {
  const auto biased = [&](int at) {
    return product(at) + (bias != nullptr ? load_pair(bias + at) : Pair{0, 0});
  };
  if (!gate) return biased(col);
  const int gate_col = 2 * col - (col & (kGateRun - 1));
  const Pair gates = biased(gate_col), ups = biased(gate_col + kGateRun);
  return {silu(gates.first) * ups.first, silu(gates.second) * ups.second};
}

}  // namespace vdcores
