#pragma once

#include "isa/ports.h"
#include "ops/linear/linear.h"

namespace vdcores {

/// The weight row behind a column of the result. With a gate, its partner is `kGateRun` rows on.
VD_DEVICE int weight_row_of(int col, bool gate) { return gate ? 2 * col - (col & (kGateRun - 1)) : col; }

/// SiLU or GELU of a gate, times its up. In a GPU's kernel, `Gelu` chooses. The CPU and the emulator have
/// only one copy of each product, so there `asks_for_gelu` can too.
template <bool Gelu>
struct Gating {
  bool asks_for_gelu = false;

  VD_DEVICE float function(float gate) const {
    return Gelu || (VD_HOST && asks_for_gelu) ? gelu_tanh(gate) : silu(gate);
  }
  VD_DEVICE float operator()(float gate, float up) const { return function(gate) * up; }
  VD_DEVICE Pair operator()(Pair gates, Pair ups) const {
    return Pair{function(gates.first), function(gates.second)} * ups;
  }
};

/// A pair of results from `product(row)`, the pair of weight rows `row` and `row + 1`.
template <class Product, class Gated>
VD_DEVICE Pair result_pair(Product product, bool gate, Gated gated, int col) {
  const int row = weight_row_of(col, gate);
  return gate ? gated(product(row), product(row + kGateRun)) : product(row);
}

}  // namespace vdcores
