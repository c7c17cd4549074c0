// How a compute core's warps share a piece of attention with heads of 256 or 512.
#pragma once

#include "ops/attention/attend_gpu.h"
#include "ops/attention/large_softmax_gpu.h"

namespace vdcores::gpu {

/// As `Attend`. With heads of 512, two warps work out the same scores, and each keeps half of the sums.
template <int Dim, bool Fp8, bool Long = false>
class AttendLarge {
  // More columns for each warp of a single token would spill where a thread has 168 registers.
  static constexpr int kCols = ptx::kWarpgroupsPassRegisters ? kLargeCols : kLargeCols / 2;
  using Running = LargeSoftmax<Dim, Fp8, kCols>;
  static constexpr int kColumnWarps = Dim / kCols, kChunkWarps = kLargestGroup / kLargeRows * kColumnWarps;
  static constexpr int kPartials = kComputeWarps / kChunkWarps;
  static constexpr int kPositions = Long ? kBlockPositions : Running::kPositions;  // that a chunk has
  static constexpr int kPromptColumnWarps = Dim / kLargeCols;
  static_assert(kComputeWarps / kPromptColumnWarps * kLargeRows == 16 * tiles_in_piece(Dim));

 public:
  static constexpr int kChunkPositions = Long ? kBlockPositions : kPageRows;

  /// On any card.
  VD_SHARED static int spare_elements(const AttentionArgs& args) {
    return kComputeWarps / (kLargestGroup / kLargeRows * Dim / kLargeCols) * args.group * args.head_pitch();
  }

  VD_DEVICE AttendLarge(const AttentionArgs& args, const Piece& piece, const Sink& out)
      : args_(args), piece_(piece), out_(out) {}

  /// Teams of warps take the chunks in turn, and their results are joined. Every thread calls `next_gates()`
  /// once the queries have been read, if there are gates. `spare` may overlap the queries.
  template <class FindSinks, class NextGates>
  VD_DEVICE void token(const bf16* queries, Fresh fresh, Core::Stream<bf16>& pages, bf16* spare,
                       FindSinks find_sinks, NextGates next_gates) const {
    const int warp = Core::uniform_warp();
    // With few heads, half of each team is idle. This leaves every scheduler a warp that is not.
    const int seat = (warp + warp / 4 * kColumnWarps % 4) % kChunkWarps;
    const int first_head = seat / kColumnWarps * kLargeRows, first_col = seat % kColumnWarps * kCols;
    const int end = piece_.end, position = piece_.position;
    Running softmax(args_.score_scale, first_col);
    pages.deal<kChunkWarps>(kPartials, [&](int index, const bf16* chunk, auto release) {
      if (const int begin = first_position(piece_, index); begin < end && first_head < args_.group) {
        if (fresh.count > 0 && position < begin + Running::kPositions)
          Running::patch(chunk, position - begin, fresh.first);
        VD_NO_UNROLL
        for (int first = begin; first < lesser(end, begin + kPositions); first += Running::kPositions) {
          // Made here, or the address of every step would be hoisted and spilled.
          const int lane = lane_index();
          const bf16* mine = queries + lesser(first_head + lane % 8, args_.group - 1) * args_.head_pitch() +
                             lane / 8 % 2 * 16 + lane / 16 * 8;
          softmax.add(chunk + (first - begin) * 2 * Dim, end - 1 - first,
                      seen_by(args_, end, position, first),
                      [&](int step) { return ptx::load_matrices(mine + 32 * step); });
          if (!Long) break;
        }
      }
      release();
    });
    const float total = softmax.total();
    const int lane = lane_index();
    Core::sync();
    if (const int head = first_head + lane / 4; head < args_.group) {
      bf16* to = spare + (warp / kChunkWarps * args_.group + head) * args_.head_pitch();
      if (first_col == 0) *reinterpret_cast<Pair*>(to + Dim) = {softmax.top(), total};
      softmax.each_sum([to = to + first_col + lane % 4 * 2](int offset, Pair sum) {
        store_pair(to + offset, sum.first, sum.second);
      });
    }
    Core::sync();
    join(spare, find_sinks(), args_.gated ? next_gates() : Gates{});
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

    ptx::Quad held[Running::kSteps] = {};
    pass_heads([&](const bf16* from) {
      const auto* words = reinterpret_cast<const uint32_t*>(from);
      VD_UNROLL
      for (int step = 0; step < Running::kSteps; ++step, words += 16)
        held[step] = {words[0], words[8], words[4], words[12]};
    });
    LargeSoftmax<Dim, Fp8, kLargeCols> softmax(args.score_scale, first_col);
    VD_NO_UNROLL
    for (int index = 0; !pages.empty(); ++index) {
      const bf16* chunk = pages.front();
      if (const int begin = first_position(piece, index); begin < piece.end && first_row < rows)
        softmax.add(chunk, piece.end - 1 - begin, seen_by(args, piece.end, piece.position + token, begin),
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
  /// Of folded pages, the chunks are all first halves and then all second halves.
  VD_DEVICE static int first_position(const Piece& piece, int chunk) {
    const bool is_second = folds_pages(Dim, Fp8) && chunk >= piece.pages.count;
    return piece.begin +
           (is_second ? (chunk - piece.pages.count) * kPageRows + kPageRows / 2 : chunk * kChunkPositions);
  }

  /// A warp takes one head, or with few heads a part of one, and so weighs the partial results once.
  VD_DEVICE void join(const bf16* spare, Sinks sinks, const Gates& gates) const {
    const int part_shift = args_.group > 4 ? 0 : args_.group > 2 ? 1 : 2;
    Core::each_team(args_.group << part_shift, [&](Team& /*team*/, int job) {
      const int head = job >> part_shift, cols = Dim >> part_shift;
      const int first = (job - (head << part_shift)) * cols + 2 * lane_index();
      Partials<kPartials> partials(spare + head * args_.head_pitch(), args_.group * args_.head_pitch(), Dim);
      const float kept = sinks.absorb(head, partials.top, partials.total),
                  factor = quotient(kept, partials.total);
      out_.write([&](const Writer& writer) {
        const AttentionResult result{args_, piece_, writer};
        const Writer to = writer.moved_to(piece_.out_row, result.col_of(head));
        if (first == 0) result.put_weight(0, head, partials.top, partials.total);
        VD_NO_UNROLL
        for (int col = first; col < first + cols; col += 2 * ptx::kWarpSize) {
          const Pair sum = partials.sum(col);
          to.put_pair(0, col, (args_.gated ? Gates::applied(gates.at(0, head, col), sum) : sum) * factor);
        }
      });
    });
  }

  const AttentionArgs& args_;
  const Piece& piece_;
  const Sink& out_;
};

}  // namespace vdcores::gpu
