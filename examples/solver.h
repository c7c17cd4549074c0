// The graph that solver.cpp runs.
#pragma once

#include <vdcores/graph.h>

#include <string>
#include <utility>

namespace vg = vdcores::graph;

inline constexpr int kIterations = 12;

inline vg::Value dot(const vg::Value& a, const vg::Value& b) {
  return vg::reduce(vdcores::Reduction::kSum, a * b);
}

/// Solves a x = b, for a symmetric positive definite a.
inline vg::Value solve(const vg::Value& a, const vg::Value& b) {
  vg::Value x = b * 0, residual = b, direction = b, norm = dot(b, b);
  for (int i = 0; i < kIterations; ++i) {
    const vg::Value product = vg::linear(direction, a, {}, "product." + std::to_string(i));
    const vg::Value step = norm / dot(direction, product);
    x = x + step * direction;
    if (i + 1 == kIterations) break;
    residual = residual - step * product;
    const vg::Value last_norm = std::exchange(norm, dot(residual, residual));
    direction = residual + norm / last_norm * direction;
  }
  return x;
}
