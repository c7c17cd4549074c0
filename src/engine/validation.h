// Refuses options and requests that can never work. Each error names the field and the cause.
#pragma once

#include <span>

#include "engine/sequence.h"
#include "vdcores/engine.h"

namespace vdcores {

void check_options(const EngineOptions& options);

void check_token_ids(std::span<const Token> tokens, const char* field, const ModelInfo& model);

/// What bounds a request, beside `ModelInfo`.
struct RequestLimits {
  int64_t tokens_in_pool = 0;  ///< Of one sequence that has the pool to itself.
  int drawable_tokens = 0;
};

/// The sequence that serves `request`, less its id, seed and adapter.
Sequence checked_sequence(Request request, const ModelInfo& model, const RequestLimits& limits);

}  // namespace vdcores
