// Recurrent layers. In a model family they declare state, which the engine keeps for each sequence. See
// docs/recurrent.md.
#pragma once

#include "vdcores/family.h"

namespace vdcores::graph {

/// Each column of x, convolved along its sequence with the `taps` weights of its row of m's `weight`. The
/// last tap is that of the token itself.
Value causal_conv(const Module& m, const Value& x, int taps);

struct DeltaRuleOptions {
  int key_heads = 0;
  int value_heads = 0;  ///< A multiple of `key_heads`.
  int key_dim = 0;      ///< A multiple of 16, up to 128, as is `value_dim`.
  int value_dim = 0;
  int taps = 4;  ///< Of the convolution; up to 4.
  float eps = 1e-6F;
};

/// Each is a `Graph::weight`.
struct DeltaRuleWeights {
  Value taps;            ///< A row for each column of `qkv`.
  Value a_log, dt_bias;  ///< One row, with a number for each value head.
  Value gain;            ///< One row of `value_dim`.
};

/// All that Gated DeltaNet does between its products, as one operator: `causal_conv` and SiLU on `qkv`, the
/// delta rule with the gates `b` and `a` of each value head, and a norm of each head, times the SiLU of `z`.
/// `state` is a `Graph::state` of f32 that nothing else reads, with a row for each `Sequence::block`. A
/// sequence begins with a row of zeros.
Value delta_rule(const Value& qkv, const Value& z, const Value& b, const Value& a,
                 const DeltaRuleWeights& weights, const Value& state, const DeltaRuleOptions& options,
                 const std::string& name = "");
int delta_rule_state_cols(const DeltaRuleOptions& options);

/// `delta_rule` with m's conv1d.weight, A_log, dt_bias and norm.weight.
Value gated_delta_rule(const Module& m, const Value& qkv, const Value& z, const Value& b, const Value& a,
                       const DeltaRuleOptions& options);

}  // namespace vdcores::graph
