#pragma once

#include <string>

#include "graph/graph.h"
#include "ops/attention/plan.h"

namespace vdcores {

struct AttentionOperands {
  Value cache;        // state; see `kPageRows`
  Value frequencies;  // f32, one row: RoPE's radians per position for dim / 2 pairs, or for a lesser multiple
                      // of 8
  float rope_scale = 1;
  Value q_gain, k_gain;  // both or neither
  float eps = 0;
  float score_scale = 0;  // 0 for the inverse root of a head's size
  Value sinks;            // a score for each query head; not with gains
  bool norms_values = false;
  Value appended;  // `Graph::updated(cache)`, if the caller wants to read that
};

/// Paged causal attention with RoPE, which appends the rows' keys and values to the cache. For each KV
/// head, `qkv` has its query heads, its key and its value, but see `AttentionArgs::slice_cols`. Each step's
/// table is written by `plan`.
Value attention(Graph& graph, const std::string& name, Value qkv, const AttentionPlan& plan,
                const AttentionOperands& operands);

}  // namespace vdcores
