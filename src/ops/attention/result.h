#pragma once

#include "isa/ports.h"
#include "ops/attention/records.h"

namespace vdcores {

/// A score for each query head that takes its share of the softmax, and has no value.
struct Sinks {
  const bf16* scores = nullptr;
  bool exist = false;  // a pointer that may be null would take two registers

  /// Of the pieces that a context is cut into, only the last has them.
  VD_DEVICE static Sinks of(const AttentionArgs& args, const Piece& piece, const Held<bf16>& all) {
    return {all.values() + (all ? piece.pages.column / args.cached_cols() * args.group : 0),
            all && piece.end > piece.position};
  }

  /// Adds a head's to `total`, the sum of exp(score - top). Returns the factor for its sums of values.
  VD_DEVICE float absorb(int head, float& top, float& total) const {
    if (!exist) return 1;
    const float sink = scores[head], highest = fmaxf(top, sink), fade = exponential(top - highest);
    total = total * fade + exponential(sink - highest);
    top = highest;
    return fade;
  }
};

/// The gates of a piece's results, before their sigmoid.
struct Gates {
  const bf16* first = nullptr;
  int head_pitch = 0, token_pitch = 0;

  VD_DEVICE const bf16* at(int token, int head, int col) const {
    return first + token * token_pitch + head * head_pitch + col;
  }
  VD_DEVICE static Pair applied(const bf16* gates, Pair values) {
    const auto [even, odd] = load_pair(gates);
    return {quotient(values.first, 1 + exponential(-even)), quotient(values.second, 1 + exponential(-odd))};
  }
};

/// Where a piece's results go, whole or partial.
struct AttentionResult {
  const AttentionArgs& args;
  const Piece& piece;
  const Writer& writer;

  VD_DEVICE int col_of(int head) const { return piece.out_col + head * args.result_pitch(); }

  /// `total` is the sum of exp(score - top).
  VD_DEVICE void put_weight(int token, int head, float top, float total) const {
    if (args.split)
      writer.put_pair(piece.out_row + token, col_of(head) + args.dim, {top + logarithm(total), 0});
  }
};

}  // namespace vdcores
