// Eight neighbouring columns: one 16-byte access in bf16, and two in fp32.
#pragma once

#include "base/math.h"

namespace vdcores {

struct Octet {
  static constexpr int kSize = 8;
  Pair pairs[kSize / 2];
};

/// Applies `f` to the pairs of `a` and `b` in turn.
template <class F>
VD_SHARED Octet zip(const Octet& a, const Octet& b, F f) {
  return {f(a.pairs[0], b.pairs[0]), f(a.pairs[1], b.pairs[1]), f(a.pairs[2], b.pairs[2]),
          f(a.pairs[3], b.pairs[3])};
}

VD_SHARED Octet operator+(const Octet& a, const Octet& b) {
  return zip(a, b, [](Pair x, Pair y) { return x + y; });
}

VD_SHARED float sum_of_squares(const Octet& values) {
  Pair sum{0, 0};
  for (const Pair pair : values.pairs) sum = sum + pair * pair;
  return sum.first + sum.second;
}

namespace detail {

struct alignas(16) FourWords {
  uint32_t words[4];
};
struct alignas(16) TwoPairs {
  Pair low, high;
};

}  // namespace detail

VD_SHARED Octet load_octet(const bf16* at) {
  const auto [words] = *reinterpret_cast<const detail::FourWords*>(at);
  return {unpack_pair(words[0]), unpack_pair(words[1]), unpack_pair(words[2]), unpack_pair(words[3])};
}

VD_SHARED Octet load_octet(const float* first_four, const float* last_four) {
  const auto first = *reinterpret_cast<const detail::TwoPairs*>(first_four);
  const auto last = *reinterpret_cast<const detail::TwoPairs*>(last_four);
  return {first.low, first.high, last.low, last.high};
}

VD_SHARED void store_octet(bf16* at, const Octet& values) {
  const auto word = [&](int i) { return pack_pair(values.pairs[i].first, values.pairs[i].second); };
  *reinterpret_cast<detail::FourWords*>(at) = {word(0), word(1), word(2), word(3)};
}

VD_SHARED void store_octet(float* first_four, float* last_four, const Octet& values) {
  *reinterpret_cast<detail::TwoPairs*>(first_four) = {values.pairs[0], values.pairs[1]};
  *reinterpret_cast<detail::TwoPairs*>(last_four) = {values.pairs[2], values.pairs[3]};
}

}  // namespace vdcores
