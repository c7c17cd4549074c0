// A family is a function from a step's tokens to their last hidden states, a row for each.
#pragma once

#include "models/scope.h"

namespace vdcores {

Value llama(const Scope& root, const ModelConfig& config);
Value qwen3(const Scope& root, const ModelConfig& config);

/// The function of `config.family`.
Value hidden_states(const Scope& root, const ModelConfig& config);

/// What follows any family: the last norm and the product with the vocabulary.
Value language_head(const Scope& root, const ModelConfig& config, Value hidden);

// The two halves of a pre-norm layer. Each adds its result to x.
Value attention_block(const Scope& layer, const ModelConfig& config, int index, Value x,
                      const HeadNorms& norms = {});
Value gated_mlp_block(const Scope& layer, const ModelConfig& config, Value x);

}  // namespace vdcores
