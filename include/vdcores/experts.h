// Mixtures of experts, for graphs and for model families. See docs/experts.md.
#pragma once

#include "vdcores/family.h"

namespace vdcores::graph {

/// Results of `Graph::weight` or of a `Module`. Each matrix has the rows of one expert after those of
/// another, and each bias is one row in the same order. The biases are optional.
struct ExpertWeights {
  Value gate, up, down;
  Value gate_bias, up_bias, down_bias;
};

struct ExpertOptions {
  int chosen = 0;                         ///< Experts for each row; up to 32.
  bool renormalize = true;                ///< The softmax is over the chosen logits, and else over all.
  float logit_scale = 1;                  ///< Multiplies the logits.
  Value scales;                           ///< Optional: a row with a factor for each expert's weight.
  Function activation = Function::kSilu;  ///< Or `kGeluTanh`.
  float sharpness = 1;                    ///< With `kSilu`, the activation is g * sigmoid(sharpness * g).
  float limit = 0;      ///< If not 0, a gate is at most this, and an up within this of zero.
  float up_offset = 0;  ///< Is added to each up after that.
};

/// For each row of x, the weighted sum of down(activation(gate(x)) * up(x)) over the experts with the largest
/// `logits`, which have a column for each. Of equal logits the first wins.
Value experts(const Value& x, const Value& logits, const ExpertWeights& weights, const ExpertOptions& options,
              const std::string& name = "");

/// `experts` with the weights of a module such as "mlp.experts", each `inner` wide. The checkpoint may have
/// them one by one or stacked.
Value expert_mlps(const Module& m, const Value& x, const Value& logits, int inner,
                  const ExpertOptions& options, bool bias = false);

}  // namespace vdcores::graph
