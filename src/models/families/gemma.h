// What Gemma's generations have in common.
#pragma once

#include <cmath>

#include "base/dtype.h"
#include "vdcores/family.h"

namespace vdcores::graph::gemma {

inline float inverse_root(int number) { return 1 / std::sqrt(static_cast<float>(number)); }

/// Times the root of `width`. transformers rounds that to the weights' type.
inline Value scaled(const Value& embeddings, int width) {
  return map(Function::kMultiply, embeddings, float{bf16(std::sqrt(static_cast<float>(width)))},
             embeddings.name() + ".scaled");
}

inline Value capped_logits(const Module& root, const Config& c, const Value& x) {
  constexpr auto kCap = "final_logit_softcapping";
  Value logits = language_head(root, c, x);
  if (!c.has(kCap)) return logits;
  if (c.number(kCap) <= 0) c.reject(kCap, "it must be positive");
  return map(Function::kSoftCap, logits, c.number(kCap), "capped_logits");
}

}  // namespace vdcores::graph::gemma
