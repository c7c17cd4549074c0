// Checkpoints store experts in several ways, and programs read one. For a module "mlp.experts", the weight
// "mlp.experts.*.gate_proj.weight" has the gate rows of every expert in turn, and likewise for `up_proj`,
// `down_proj` and their `bias`. It is made of one of these:
//
//   experts.N.gate_proj.weight    one by one, perhaps quantized; Mixtral's are block_sparse_moe.experts.N.w1
//   experts.gate_up_proj          [experts, gates and then ups, inputs]
//   the same with a `_bias`       gpt-oss: gates and ups alternate, and unless quantized the inputs come
//   first
#pragma once

#include <memory>

#include "checkpoint/checkpoint.h"

namespace vdcores {

/// Whether this is the name of such a weight.
inline bool is_of_experts(std::string_view name) { return name.find(".*.") != std::string_view::npos; }

/// `weights`, which reads `files`, with those names too.
std::shared_ptr<WeightSource> with_stacked_experts(std::shared_ptr<const Checkpoint> files,
                                                   std::shared_ptr<WeightSource> weights);

}  // namespace vdcores
