#pragma once

#include <vector>

#include "engine/adapter_pool.h"
#include "engine/runner.h"
#include "engine/state_pool.h"

namespace vdcores {

struct ForcedSequence {
  std::span<const Token> tokens;
  AdapterRef adapter;
};

/// Runs given sequences together on an idle runner, and returns each one's [length][vocab_size] logits.
std::vector<std::vector<float>> teacher_forced_logits(std::span<const ForcedSequence> sequences,
                                                      int rows_per_step, int vocab_size, Runner& runner,
                                                      StatePool& state, AdapterPool& adapters);

}  // namespace vdcores
