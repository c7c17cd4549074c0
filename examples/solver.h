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
  for (int i = 0;; ++i) {
    const vg::Value product = vg::linear(direction, a, {}, "product." + std::to_string(i));
    const vg::Value step = norm / dot(direction, product);
    if (i + 1 == kIterations) return x + step * direction;
    residual = residual - step * product;
    const vg::Value last_norm = std::exchange(norm, dot(residual, residual)), kept = norm / last_norm;
    x = x + step * direction;  // here, because the cores would otherwise only wait for the dot product
    direction = residual + kept * direction;
  }
}
