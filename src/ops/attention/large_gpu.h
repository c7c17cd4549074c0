// How a compute core's warps share a piece of attention with heads of 256 or 512.
#pragma once

#include "ops/attention/attend_gpu.h"
#include "ops/attention/large_token_gpu.h"

namespace vdcores::gpu {

/// As `Attend`. In a prompt with heads of 512, two warps work out the same scores, and each keeps half of the
/// sums.
template <int Dim, bool Fp8, bool Long = false>
class AttendLarge {
  using Page = Sheet<Dim, Fp8>;
  using Token = LargeToken<Dim, Fp8, Long ? 2 : 1>;
  static constexpr int kPromptColumnWarps = Dim / kLargeCols;
  static_assert(kComputeWarps / kPromptColumnWarps * kLargeRows == 16 * tiles_in_piece(Dim));

 public:
  static constexpr int kChunkPositions = Long ? kBlockPositions : kPageRows, kChunkTiles = 1;

  VD_SHARED static int spare_elements(const AttentionArgs& /*args*/) {
    return sizeof(typename Token::Exchange) / sizeof(bf16);
  }

  VD_DEVICE AttendLarge(const AttentionArgs& args, const Piece& piece, const Sink& out)
      : args_(args), piece_(piece), out_(out) {}

  /// Every thread calls `next_gates()` once the queries have been read, if there are gates.
  template <class FindSinks, class NextGates>
  VD_DEVICE void token(const bf16* queries, Fresh fresh, Core::Stream<bf16>& pages, bf16* spare,
                       FindSinks find_sinks, NextGates next_gates) const {
    Token token(args_, piece_, *reinterpret_cast<Token::Exchange*>(spare));
    token.add(queries, fresh, pages);
    token.put(out_, find_sinks(), args_.gated ? next_gates() : Gates{});
  }

  /// Several tokens. Each warp keeps eight of their query heads in registers, and goes through all chunks.
  template <class FindSinks>
  VD_DEVICE static void tokens(const AttentionArgs& args, const Piece& piece, Core::Stream<bf16>& queries,
                               Core::Stream<bf16>& pages, const Sink& out, FindSinks find_sinks) {
    if constexpr (Long)
      return Attend<Dim, Fp8, Long>::tokens_by_halves(args, piece, queries, pages, out, find_sinks);
    const int warp = Core::uniform_warp(), first_row = warp / kPromptColumnWarps * kLargeRows;
    const int rows = piece.queries.count * args.group, row = first_row + lane_index() / 4;
    const int token = lesser(row, rows - 1) / args.group, head = lesser(row, rows - 1) - token * args.group;
    const int first_col = warp % kPromptColumnWarps * kLargeCols, col = lane_index() % 4 * 2;
    // Calls `read(head)` with this lane's head, in the chunk that has it.
    const auto pass_heads = [&](auto read) {
      VD_NO_UNROLL
      for (int first = 0; first < piece.queries.count; first += queries.chunk_rows()) {
        const bf16* chunk = queries.front();
        if (token >= first && token < first + queries.chunk_rows())
          read(chunk + ((token - first) * args.group + head) * (Dim + 8) + col);
        queries.pop();
      }
    };

    ptx::Quad held[Page::kSteps] = {};
    pass_heads([&](const bf16* from) {
      const auto* words = reinterpret_cast<const uint32_t*>(from);
      VD_UNROLL
      for (int step = 0; step < Page::kSteps; ++step, words += 16)
        held[step] = {words[0], words[8], words[4], words[12]};
    });
    LargeSoftmax<Dim, Fp8> softmax(args.score_scale, first_col);
    VD_NO_UNROLL
    for (int index = 0; !pages.empty(); ++index) {
      const bf16* chunk = pages.front();
      if (const int begin = Page::first_position(piece, index); begin < piece.end && first_row < rows)
        softmax.add({chunk, piece.end - 1 - begin}, seen_by(args, piece.end, piece.position + token, begin),
                    [&](int step) { return held[step]; });
      pages.pop();
    }
    if (args.gated)
      pass_heads([&](const bf16* gates) {
        softmax.each_sum(
            [&](int offset, Pair& sum) { sum = Gates::applied(gates + first_col + offset, sum); });
      });

    float top = softmax.top(), total = softmax.total();
    if (row >= rows) return;
    const float kept = find_sinks().absorb(head, top, total), factor = quotient(kept, total);
    out.write([&](const Writer& any) {
      any.specialized([&](const Writer& writer) {
        const AttentionResult result{args, piece, writer};
        if (first_col + col == 0) result.put_weight(token, head, top, total);
        softmax.each_sum([&, to = writer.from(result.col_of(head) + first_col + col)](int offset, Pair sum) {
          to.put_pair(piece.out_row + token, offset, sum * factor);
        });
      });
    });
  }

 private:
  const AttentionArgs& args_;
  const Piece& piece_;
  const Sink& out_;
};

}  // namespace vdcores::gpu
