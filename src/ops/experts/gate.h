#pragma once

#include "base/math.h"

namespace vdcores::experts {

/// g * sigmoid(slope * g + cubic * g^3) * (u + offset), where g is the gate, and at most `limit`, and u is
/// the up, and within `limit` of zero. That is SiLU, GELU by tanh, or gpt-oss's gate, all without a branch.
struct Gate {
  float slope = 1, cubic = 0, limit = INFINITY, offset = 0;

  VD_SHARED float operator()(float gate, float up) const {
    gate = lesser(gate, limit);
    up = greater(lesser(up, limit), -limit);
    return quotient(gate, 1 + exponential(-gate * (slope + cubic * gate * gate))) * (up + offset);
  }
  VD_SHARED Pair operator()(Pair gates, Pair ups) const {
    return {(*this)(gates.first, ups.first), (*this)(gates.second, ups.second)};
  }
};

}  // namespace vdcores::experts
