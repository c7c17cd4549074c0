#pragma once

#include <vector>

#include "ops/attention/result.h"

namespace vdcores::cpu {

/// The running softmax of a piece's queries.
class PieceSoftmax {
 public:
  PieceSoftmax(const AttentionArgs& args, const Piece& piece);

  void set_query(int token, const bf16* heads);
  /// `fresh` is the key and value of the piece's one token, if the page does not have them yet.
  void add_page(const Tile<bf16>& page, const bf16* fresh);
  void write(const Sink& out) const;

 private:
  const AttentionArgs& args_;
  const Piece& piece_;
  std::vector<float> queries_, sums_;  // [token][head][dim]
  std::vector<float> tops_, totals_;   // [token][head]
};

/// As `gpu::Attend`.
struct Attend {
  const AttentionArgs& args;
  const Piece& piece;
  const Sink& out;

  Attend(const AttentionArgs& args, const Piece& piece, const Sink& out)
      : args(args), piece(piece), out(out) {}

  template <class Chunks>
  void token(const bf16* queries, const bf16* fresh, Chunks& pages, bf16* /*spare*/) const {
    PieceSoftmax softmax(args, piece);
    softmax.set_query(0, queries);
    while (pages.has_next()) softmax.add_page(pages.next(), fresh);
    softmax.write(out);
  }

  template <class Chunks>
  static void tokens(const AttentionArgs& args, const Piece& piece, Chunks& queries, Chunks& pages,
                     const Sink& out) {
    PieceSoftmax softmax(args, piece);
    const Tile<bf16> all = queries.whole();
    for (int token = 0; token < all.rows; ++token) softmax.set_query(token, all.at(token, 0));
    while (pages.has_next()) softmax.add_page(pages.next(), nullptr);
    softmax.write(out);
  }
};

}  // namespace vdcores::cpu
