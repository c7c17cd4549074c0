#pragma once

#include "isa/ports.h"
#include "ops/attention/records.h"

namespace vdcores {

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
