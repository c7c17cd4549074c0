// A language model in plain loops, as the reference where transformers is not at hand.
#pragma once

#include <span>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "vdcores/engine.h"

namespace vdcores::testing {

struct TinyShape {
  const char* family = "llama";
  int hidden = 64, inner = 96, layers = 2, heads = 4, kv_heads = 2, head_dim = 32, vocab = 101;
  bool tied = false, bias = false;
  int window = 0;  // of the even layers
};

/// With seeded random weights.
ModelSource tiny_model(const TinyShape& shape);

std::vector<Token> random_tokens(int count, int vocab, uint64_t seed);

enum class Precision : uint8_t { kFloat, kBf16 };

/// Logits as [position][vocab]. With `kBf16`, every intermediate is rounded as a bf16 model would round it.
std::vector<float> plain_logits(const ModelSource& model, std::span<const Token> tokens, Precision precision,
                                bool fp8_cache = false);

/// |got - expected| / |expected|, or infinity if there is a NaN.
double relative_error(std::span<const float> got, std::span<const float> expected);

}  // namespace vdcores::testing
