#pragma once

#include "ops/attention/result.h"
#include "ops/simd/kernels.h"

namespace vdcores::cpu {

/// The running softmax of a piece's queries, by token and then head. A thread has one at a time.
class PieceSoftmax {
 public:
  /// A row of `tokens` has one token's query heads.
  PieceSoftmax(const AttentionArgs& args, const Piece& piece, const Tile<bf16>& tokens,
               const simd::Kernels& kernels = simd::fastest_kernels());

  template <class Chunks>
  void add_pages(Chunks& pages, Fresh fresh) {
    if (!pages.has_next()) return;
    // A tile is a view here, so it outlasts the next call.
    Tile<bf16> page = pages.next();
    while (pages.has_next()) {
      const Tile<bf16> next = pages.next();
      add_page(page, next, fresh);
      page = next;
    }
    add_page(page, page, fresh);
  }

  float top(int query) const { return tops_[query]; }
  /// Of exp(score - top).
  float total(int query) const;
  /// Of the values, with those weights.
  const float* sums(int query) const { return sums_ + query * args_.dim; }

  void write(const Sink& out, Sinks sinks = {}, const Gates& gates = {}) const;

 private:
  void add_page(const Tile<bf16>& page, const Tile<bf16>& next, Fresh fresh);

  const AttentionArgs& args_;
  const Piece& piece_;
  const simd::Kernels& kernels_;
  // See simd::PageAttention.
  simd::Rows queries_;
  Span* visible_;
  float *tops_, *totals_, *sums_;
};

/// As `gpu::Attend`.
struct Attend {
  const AttentionArgs& args;
  const Piece& piece;
  const Sink& out;

  Attend(const AttentionArgs& args, const Piece& piece, const Sink& out)
      : args(args), piece(piece), out(out) {}

  template <class Chunks, class FindSinks, class NextGates>
  void token(const bf16* queries, Fresh fresh, Chunks& pages, bf16* /*spare*/, FindSinks find_sinks,
             NextGates next_gates) const {
    PieceSoftmax softmax(args, piece, {.data = reinterpret_cast<const std::byte*>(queries), .rows = 1});
    softmax.add_pages(pages, fresh);
    softmax.write(out, find_sinks(), args.gated ? next_gates() : Gates{});
  }

  template <class Chunks, class FindSinks>
  static void tokens(const AttentionArgs& args, const Piece& piece, Chunks& queries, Chunks& pages,
                     const Sink& out, FindSinks find_sinks) {
    const Tile<bf16> heads = queries.whole();
    PieceSoftmax softmax(args, piece, heads);
    softmax.add_pages(pages, {});
    softmax.write(
        out, find_sinks(),
        {heads.at(0, args.group * args.head_pitch()), args.head_pitch(), heads.pitch / int{sizeof(bf16)}});
  }
};

}  // namespace vdcores::cpu
