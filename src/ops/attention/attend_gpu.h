// How a compute core's warps share a piece of attention.
#pragma once

#include "ops/attention/result.h"
#include "ops/attention/softmax_gpu.h"

namespace vdcores::gpu {

/// The four warps that a thread is one of, where they work apart from the other four as a `Core` would.
struct Warpgroup {
  static constexpr bool kIsGpu = true;
  static constexpr int kWarps = 4, kThreads = kWarps * ptx::kWarpSize;

  VD_DEVICE static int index() { return Core::uniform_warp() / kWarps; }
  template <class F>
  VD_DEVICE static void each(int count, F f) {
    VD_NO_UNROLL
    for (int i = ptx::thread_index() % kThreads; i < count; i += kThreads) f(i);
  }
  template <class F>
  VD_DEVICE static void each_team(int count, F f) {
    Team team;
    VD_NO_UNROLL
    for (int i = Core::uniform_warp() % kWarps; i < count; i += kWarps) f(team, i);
  }
  VD_DEVICE static void sync() { ptx::sync_threads(kComputeBarrier + 1 + index(), kThreads); }
};

/// With `Long`, a warpgroup takes four pages at a time of what all its queries see, or two of heads of 256.
/// `Crew` works on a single token.
template <int Dim, bool Fp8, bool Long = false, class Crew = Core>
class Attend {
  static constexpr int kBlockPages = Long && Dim <= kLargestSmallHead ? 4 : 2;
  // A chunk is a warpgroup's block, or more if that fits 16 KB.
  static constexpr int kBlocks = kBlockPages == 4 || Dim == 64 || (Dim == 128 && Fp8) ? 2 : 1;
  static constexpr int kWarps = Crew::kWarps;
  static constexpr int kCrewThreads = kWarps * ptx::kWarpSize;
  using Prompt = WarpSoftmax<Dim, 2, Fp8>;
  static constexpr int kParts = Fp8 ? 1 : 2;
  // A warp takes eight of a token's query heads, so more need two warps for each block.
  static constexpr int kBlockWarps = Dim == kAnyHeads ? 2 : 1, kPartials = kWarps / kBlockWarps;
  static constexpr int kHeadPairs = (Dim == kAnyHeads ? 128 : Dim) / 2;
  static constexpr bool kAimsEarly = ptx::kWarpgroupsPassRegisters && !Fp8;  // or it would spill

 public:
  static constexpr int kChunkPositions = kBlocks * kBlockPositions;
  /// In a chunk of a prompt's queries. Beside long blocks their ring has four slots, and should hold them
  /// all.
  static constexpr int kChunkTiles = Long ? 2 : 1;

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
        aim_(kAimsEarly ? aim(ptx::thread_index() % kCrewThreads) : Target{}) {}

  /// The warps take the blocks in turn, and their results are joined. Only large heads have gates.
  template <class FindSinks, class NextGates>
  VD_DEVICE void token(const bf16* queries, Fresh fresh, Core::Stream<bf16>& pages, bf16* spare,
                       FindSinks find_sinks, NextGates /*next_gates*/) const {
    const int warp = Core::uniform_warp() % kWarps, partial = warp / kBlockWarps,
              first_head = warp % kBlockWarps * 8;
    const int heads = args_.group - first_head;
    WarpSoftmax<Dim, 1, Fp8> softmax(args_);
    softmax.take_queries(queries + (heads > 0 ? first_head * args_.head_pitch() : 0), greater(heads, 1),
                         args_.head_pitch());
    // In order, the first warp takes all blocks, and the join adds nothing to its result.
    const bool in_order = args_.in_order;
    const int first_block = !in_order ? warp % kBlocks : warp % kBlocks * kBlocks;
    const auto take = [&](int index, const bf16* chunk, auto release) {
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
    };
    pages.deal<kBlocks * kBlockWarps, kWarps>(in_order ? 1 : kPartials / kBlocks, take);
    if (in_order) softmax.normalize();
    softmax.each_result(heads, [&](int head, int col, float top, float total) {
      bf16* to = spare + (partial * args_.group + first_head + head) * args_.head_pitch();
      *reinterpret_cast<Pair*>(to + args_.dim) = {top, total};
      return
          [to = to + col](int offset, Pair values) { store_pair(to + offset, values.first, values.second); };
    });
    const Sinks sinks = find_sinks();
    Crew::sync();
    Crew::each(args_.group * kHeadPairs, [&](int item) {
      join(spare, item, kAimsEarly && item < kCrewThreads ? aim_ : aim(item), sinks);
    });
  }

  /// Several tokens. Each warp takes one tile of queries, and goes through all the blocks.
  template <class FindSinks>
  VD_DEVICE static void tokens(const AttentionArgs& args, const Piece& piece, Core::Stream<bf16>& queries,
                               Core::Stream<bf16>& pages, const Sink& out, FindSinks find_sinks) {
    const Tokens mine(args, piece, Core::uniform_warp());
    queries.deal_one<kChunkTiles>([&](const bf16* chunk, auto release) {
      if (kChunkTiles > 1 && mine.count <= 0) return release();
      const int rows_before = Core::uniform_warp() % kChunkTiles * args.tile_tokens() * args.group;
      Prompt softmax(args);
      softmax.take_queries(chunk + rows_before * args.head_pitch(), mine.count * args.group,
                           args.head_pitch());
      release();
      add_pages(softmax, args, piece, mine, pages);
      put_results(softmax, args, piece, mine, out, find_sinks(), nullptr);
    });
    pages.skip_rest();
  }

  /// The same for heads of 256. Both warpgroups work out the same scores, and each keeps half of the sums.
  template <class FindSinks>
  VD_DEVICE static void tokens_by_halves(const AttentionArgs& args, const Piece& piece,
                                         Core::Stream<bf16>& queries, Core::Stream<bf16>& pages,
                                         const Sink& out, FindSinks find_sinks) {
    const int tile = Core::uniform_warp() % Warpgroup::kWarps;
    const Tokens mine(args, piece, tile);
    Prompt softmax(args, Warpgroup::index() * kLargestSmallHead);
    VD_NO_UNROLL
    for (int first = 0; first < piece.queries.count; first += args.tile_tokens(), queries.pop())
      if (const bf16* heads = queries.front(); first == mine.first)
        softmax.take_queries(heads, mine.count * args.group, args.head_pitch());
    if (mine.count <= 0) return pages.skip_rest();
    add_pages(softmax, args, piece, mine, pages);
    VD_NO_UNROLL
    for (int other = 0; args.gated && other < tile; ++other) queries.front(), queries.pop();
    put_results(softmax, args, piece, mine, out, find_sinks(), args.gated ? queries.front() : nullptr);
  }

 private:
  /// Those of a piece that are in one of its tiles.
  struct Tokens {
    VD_DEVICE Tokens(const AttentionArgs& args, const Piece& piece, int tile)
        : first(tile * args.tile_tokens()), count(lesser(args.tile_tokens(), piece.queries.count - first)) {}

    int first, count;
  };

  /// The positions that all queries of so many first tiles see; none unless each tile has some.
  VD_DEVICE static Span open_to(const AttentionArgs& args, const Piece& piece, int tiles) {
    const int begin = piece.position + tiles * args.tile_tokens() - args.window;
    return {begin, (tiles - 1) * args.tile_tokens() < piece.queries.count ? piece.position + 1 - begin : 0};
  }

  VD_DEVICE static void add_pages(Prompt& softmax, const AttentionArgs& args, const Piece& piece, Tokens mine,
                                  Core::Stream<bf16>& pages) {
    const int first = piece.position + mine.first, after = first + mine.count, end = piece.end,
              row = lane_index() / 4;
    const int positions[2] = {first + row / args.group, first + (row + 8) / args.group};
    const int warpgroup = Warpgroup::index();
    const bool has_both =
        is_large_head(Dim) || (kComputeWarps - 1) * args.tile_tokens() < piece.queries.count;
    const Span open = pages.slots() > 1 && (has_both || warpgroup == 0)
                          ? open_to(args, piece, has_both ? tiles_in_piece(Dim) : Warpgroup::kWarps)
                          : Span{};
    VD_NO_UNROLL
    for (int chunk_begin = piece.begin; chunk_begin < after; chunk_begin += kChunkPositions) {
      if constexpr (Dim != kAnyHeads && !Fp8) {
        // The tensor cores would read the rows after the end too, and those may hold NaN.
        const bool goes_to_end = Long && end % kPageRows == 0;
        const int open_chunks = (open.end() - chunk_begin) / kChunkPositions;
        if (const int chunks = goes_to_end ? pages.left() : open_chunks;
            chunk_begin >= open.begin && chunk_begin < open.end() && chunks > 0) {
          chunk_begin += (chunks - 1) * kChunkPositions;
          const auto seen = [&](int r) { return lesser(positions[r] + 1, end) - chunk_begin; };
          softmax.template add_as_warpgroup<kBlockPages, 2 * kBlocks / kBlockPages>(
              pages, chunks,
              Long ? Diagonal{chunks - open_chunks, end - chunk_begin, {seen(0), seen(1)}} : Diagonal{},
              has_both && pages.slots() > 2 ? Alternation(warpgroup) : Alternation());
          continue;
        }
      }
      const bf16* block = pages.front();
      VD_NO_UNROLL
      for (int begin = chunk_begin; begin < lesser(chunk_begin + kChunkPositions, after);
           begin += kBlockPositions, block += kBlockPositions * kParts * args.dim)
        softmax.add(block, end - 1 - begin,
                    {seen_by(args, end, positions[0], begin), seen_by(args, end, positions[1], begin)});
      pages.pop();
    }
    pages.skip_rest();
  }

  /// `gates` lie as the tile's queries did, or are null.
  VD_DEVICE static void put_results(const Prompt& softmax, const AttentionArgs& args, const Piece& piece,
                                    Tokens mine, const Sink& out, Sinks sinks, const bf16* gates) {
    const auto put = [&](const Writer& writer) {
      const AttentionResult result{args, piece, writer};
      softmax.each_result(mine.count * args.group, [&](int query, int col, float top, float total) {
        const int token = mine.first + query / args.group, head = query % args.group;
        const float kept = sinks.absorb(head, top, total);
        if (col == 0) result.put_weight(token, head, top, total);
        return [&, to = writer.from(result.col_of(head) + col).moved_to(piece.out_row + token, 0),
                gate = query * args.head_pitch() + col,
                inverse = quotient(kept, total)](int offset, Pair values) {
          to.put_pair(0, offset,
                      (gates != nullptr ? Gates::applied(gates + gate + offset, values) : values) * inverse);
        };
      });
    };
    out.write([&](const Writer& writer) { writer.specialized(put); });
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
