// How a compute core's warps share a piece of attention.
#pragma once

#include "ops/attention/result.h"
#include "ops/attention/softmax_gpu.h"

namespace vdcores::gpu {

/// A warpgroup takes `BlockPages` at a time of what all its queries see.
template <int Dim, bool Fp8, int BlockPages>
class Attend {
  // A chunk is a warpgroup's block, or more if that fits 16 KB.
  static constexpr int kBlocks = BlockPages == 4 || Dim == 64 || (Dim == 128 && Fp8) ? 2 : 1;
  static constexpr int kParts = Fp8 ? 1 : 2;
  // A warp takes eight of a token's query heads, so more need two warps for each block.
  static constexpr int kBlockWarps = Dim == kAnyHeads ? 2 : 1, kPartials = kComputeWarps / kBlockWarps;
  static constexpr int kHeadPairs = (Dim == kAnyHeads ? 128 : Dim) / 2;
  static constexpr bool kAimsEarly = ptx::kWarpgroupsPassRegisters;  // or it would spill

 public:
  static constexpr int kChunkPositions = kBlocks * kBlockPositions;

  /// What `token` needs at `spare`.
  VD_SHARED static int spare_elements(const AttentionArgs& args) {
    return kPartials * args.group * args.head_pitch();
  }

  /// Prepares all that it can for a piece of one token, before its query has arrived.
  VD_DEVICE Attend(const AttentionArgs& args, const Piece& piece, const Sink& out)
      : args_(args),
        piece_(piece),
        out_(out),
        begin_(piece.begin),
        end_(piece.end),
        position_(piece.position),
        aim_(kAimsEarly ? aim(ptx::thread_index()) : Target{}) {}

  /// The warps take the blocks in turn, and their results are joined. Only large heads have gates.
  template <class FindSinks, class NextGates>
  VD_DEVICE void token(const bf16* queries, Fresh fresh, Core::Stream<bf16>& pages, bf16* spare,
                       FindSinks find_sinks, NextGates /*next_gates*/) const {
    const int warp = Core::uniform_warp(), partial = warp / kBlockWarps, first_head = warp % kBlockWarps * 8;
    const int heads = args_.group - first_head;
    WarpSoftmax<Dim, 1, Fp8> softmax(args_, queries + (heads > 0 ? first_head * args_.head_pitch() : 0),
                                     greater(heads, 1));
    // In order, the first warp takes all blocks, and the join adds nothing to its result.
    const bool in_order = args_.in_order;
    const int first_block = !in_order ? warp % kBlocks : warp % kBlocks * kBlocks;
    pages.deal<kBlocks * kBlockWarps>(in_order ? 1 : kPartials / kBlocks, [&](int index, const bf16* chunk,
                                                                              auto release) {
      VD_NO_UNROLL
      for (int number = first_block; number < kBlocks; ++number) {
        const int begin = begin_ + index * kChunkPositions + number * kBlockPositions;
        if (begin >= end_) break;
        const bf16* block = chunk + number * kBlockPositions * kParts * args_.dim;
        if (const int first = position_ + 1 - fresh.count - begin; fresh.count > 0 && first < kBlockPositions)
          softmax.patch(block, {first, fresh.count}, fresh.first, args_.fresh_pitch());
        softmax.add(block, end_ - 1 - begin, {seen_by(args_, end_, position_, begin)});
        if (!in_order) break;
      }
      release();
    });
    if (in_order) softmax.normalize();
    softmax.each_result(heads, [&](int head, int col, float top, float total) {
      bf16* to = spare + (partial * args_.group + first_head + head) * args_.head_pitch();
      *reinterpret_cast<Pair*>(to + args_.dim) = {top, total};
      return
          [to = to + col](int offset, Pair values) { store_pair(to + offset, values.first, values.second); };
    });
    const Sinks sinks = find_sinks();
    Core::sync();
    Core::each(args_.group * kHeadPairs, [&](int item) {
      join(spare, item, kAimsEarly && item < kComputeThreads ? aim_ : aim(item), sinks);
    });
  }

  /// Several tokens. Each warp takes one chunk of queries, and goes through all the blocks.
  template <class FindSinks>
  VD_DEVICE static void tokens(const AttentionArgs& args, const Piece& piece, Core::Stream<bf16>& queries,
                               Core::Stream<bf16>& pages, const Sink& out, FindSinks find_sinks) {
    const int first_token = Core::uniform_warp() * args.tile_tokens();
    const int count = lesser(args.tile_tokens(), piece.queries.count - first_token);
    queries.deal_one([&](const bf16* tile, auto release) {
      WarpSoftmax<Dim, 2, Fp8> softmax(args, tile, count * args.group);
      release();
      const int first = piece.position + first_token, end = piece.end, row = lane_index() / 4;
      const int positions[2] = {first + row / args.group, first + (row + 8) / args.group};
      const Span open = pages.slots() > 1 ? open_to_warpgroup(args, piece) : Span{};
      VD_NO_UNROLL
      for (int chunk_begin = piece.begin; chunk_begin < first + count; chunk_begin += kChunkPositions) {
        if constexpr (Dim != kAnyHeads && !Fp8)
          if (const int chunks = (open.end() - chunk_begin) / kChunkPositions;
              chunk_begin >= open.begin && chunks > 0) {
            softmax.template add_as_warpgroup<BlockPages, 2 * kBlocks / BlockPages>(pages, chunks);
            chunk_begin += (chunks - 1) * kChunkPositions;
            continue;
          }
        const bf16* block = pages.front();
        VD_NO_UNROLL
        for (int begin = chunk_begin; begin < lesser(chunk_begin + kChunkPositions, first + count);
             begin += kBlockPositions, block += kBlockPositions * kParts * args.dim)
          softmax.add(block, end - 1 - begin,
                      {seen_by(args, end, positions[0], begin), seen_by(args, end, positions[1], begin)});
        pages.pop();
      }
      pages.skip_rest();
      const Sinks sinks = find_sinks();
      const auto put_results = [&](const Writer& writer) {
        const AttentionResult result{args, piece, writer};
        softmax.each_result(count * args.group, [&](int query, int col, float top, float total) {
          const int token = first_token + query / args.group, head = query % args.group;
          const float kept = sinks.absorb(head, top, total);
          if (col == 0) result.put_weight(token, head, top, total);
          return [to = writer.from(result.col_of(head) + col).moved_to(piece.out_row + token, 0),
                  inverse = quotient(kept, total)](int offset, Pair values) {
            to.put_pair(0, offset, values * inverse);
          };
        });
      };
      out.write([&](const Writer& writer) { writer.specialized(put_results); });
    });
    pages.skip_rest();
  }

 private:
  /// The positions that all queries of this warpgroup see; none unless each of its warps has some.
  VD_DEVICE static Span open_to_warpgroup(const AttentionArgs& args, const Piece& piece) {
    const int tile = args.tile_tokens(), first_token = Core::uniform_warp() / 4 * 4 * tile;
    const int first = piece.position + first_token, begin = first + 4 * tile - args.window;
    return {begin, first_token + 3 * tile < piece.queries.count ? first + 1 - begin : 0};
  }

  // An item is a pair of columns of one head.
  VD_DEVICE static int head_of(int item) {
    return static_cast<int>(static_cast<unsigned>(item) / kHeadPairs);
  }
  VD_DEVICE static int col_of(int item) {
    return static_cast<int>(static_cast<unsigned>(item) % kHeadPairs * 2);
  }

  VD_DEVICE int out_col(int item) const {
    return piece_.out_col + head_of(item) * args_.result_pitch() + col_of(item);
  }
  VD_DEVICE Target aim(int item) const { return out_.aim(piece_.out_row, out_col(item)); }

  VD_DEVICE void join(const bf16* spare, int item, const Target& to, Sinks sinks) const {
    const int dim = args_.dim, pitch = args_.group * args_.head_pitch(), col = col_of(item);
    if (col >= dim) return;
    Partials<kPartials> partials(spare + head_of(item) * args_.head_pitch(), pitch, dim);
    const Pair sum = partials.sum(col);
    const float kept = sinks.absorb(head_of(item), partials.top, partials.total);
    out_.put_pair(to, piece_.out_row, out_col(item), sum * quotient(kept, partials.total));
    if (args_.split && col == 0)
      out_.put_pair(piece_.out_row, out_col(item) + dim, {partials.top + logarithm(partials.total), 0});
  }

  const AttentionArgs& args_;
  const Piece& piece_;
  const Sink& out_;
  int begin_, end_, position_;
  Target aim_;  // of this thread's first item
};

}  // namespace vdcores::gpu
