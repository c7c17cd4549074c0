// Sampling by a plain sort, in the order of transformers and vLLM.
#pragma once

#include <span>
#include <vector>

#include "vdcores/engine.h"

namespace vdcores::testing {

/// The logits after bias and penalties. NaN counts as minus infinity.
std::vector<double> reference_scores(std::span<const float> logits, const SamplingParams& params,
                                     std::span<const Token> prompt = {}, std::span<const Token> reply = {});

/// Each token's probability after temperature, top-k, top-p and min-p. Ties stay or go together.
std::vector<double> reference_distribution(std::span<const double> scores, const SamplingParams& params);

/// All tokens, the highest first and the lowest id first among equals.
std::vector<Token> sorted_tokens(std::span<const double> scores);

}  // namespace vdcores::testing
