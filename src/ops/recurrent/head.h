// What a value head does to each row apart from its matrix.
#pragma once

#include "isa/ports.h"
#include "ops/recurrent/shape.h"

namespace vdcores::delta {

VD_DEVICE uint32_t word_at(const bf16* pair) { return *reinterpret_cast<const uint32_t*>(pair); }

/// Of the norm of a row's result.
VD_DEVICE float norm_factor(float squares, const Args& args) {
  return rms_factor(squares, quotient(1, args.shape.value_dim), args.eps);
}

struct Head {
  const Args& args;
  const Held<bf16>& gates;
  const Held<bf16>& taps;       // a row for each column of the query, the key and the value
  const Held<bf16>& constants;  // the norm's gain, and then A_log and dt_bias of all heads

  VD_DEVICE Gates gates_of(int row) const {
    // A decay of exp(-50) is as good as none left, and keeps a tile's sums of these small enough to subtract.
    constexpr float kLinearFrom = 20, kLeastLogDecay = -50;
    const int heads = args.shape.value_heads, head = args.head;
    const auto gate = [&](int which) -> float {
      return args.gates_are_transposed ? gates(which, row) : gates(row, which * heads + head);
    };
    const bf16* a_log = constants.values() + args.shape.value_dim + head;
    const float step = gate(1) + a_log[heads];
    const float log_decay = -exponential(*a_log) * (step > kLinearFrom ? step : log1pf(exponential(step)));
    return {log_decay < kLeastLogDecay ? kLeastLogDecay : log_decay, quotient(1, 1 + exponential(-gate(0)))};
  }

  /// What multiplies two columns of the normed result.
  VD_DEVICE Pair output_gate(Pair z, int col) const {
    return Pair{silu(z.first), silu(z.second)} * load_pair(constants.values() + col);
  }
};

/// Goes down two neighbouring columns of a part. Pairs of bf16 come and go as words.
class Convolution {
 public:
  /// `earlier(n)` is the input n rows before the first.
  template <class Earlier>
  VD_DEVICE Convolution(const Head& head, int part, int col, Earlier earlier) {
    const Shape& shape = head.args.shape;
    const auto taps_of = [&](int next) {
      const bf16* given = head.taps.at(part * shape.key_dim + col + next, 0);
      return *reinterpret_cast<const uint64_t*>(given) << 16 * (kTaps - shape.taps);
    };
    const uint64_t first = taps_of(0), second = taps_of(1);
    VD_UNROLL
    for (int tap = 0; tap < kTaps; tap += 2) {
      const Pair a = unpack_pair(static_cast<uint32_t>(first >> 16 * tap)),
                 b = unpack_pair(static_cast<uint32_t>(second >> 16 * tap));
      taps_[tap] = {a.first, b.first}, taps_[tap + 1] = {a.second, b.second};
    }
    VD_UNROLL
    for (int row = 0; row < kEarlierRows; ++row) rows_[row] = unpack_pair(earlier(kEarlierRows - row));
  }

  /// With its SiLU.
  VD_DEVICE uint32_t next(uint32_t input) {
    const Pair values = unpack_pair(input);
    const Pair sum = rows_[0] * taps_[0] + rows_[1] * taps_[1] + rows_[2] * taps_[2] + values * taps_[3];
    rows_[0] = rows_[1], rows_[1] = rows_[2], rows_[2] = values;
    return pack_pair(silu(sum.first), silu(sum.second));
  }

 private:
  static_assert(kTaps * sizeof(bf16) == sizeof(uint64_t));

  Pair taps_[kTaps], rows_[kEarlierRows];
};

}  // namespace vdcores::delta
