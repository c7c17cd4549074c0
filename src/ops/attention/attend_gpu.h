// Attention on tensor cores. The MMA's 16 rows are query heads, of one token or of several, and the
// weights stay in registers between the two products.
#pragma once

#include "ops/attention/result.h"
#include "runtime/cuda/compute_core.h"

namespace vdcores::gpu {

/// Positions that a warp takes at once, one for each lane.
constexpr int kBlockPositions = ptx::kWarpSize;

/// Blocks in a chunk of 16 KB.
VD_SHARED constexpr int blocks_per_chunk(int dim_variant) { return dim_variant == 64 ? 2 : 1; }

/// One warp's running softmax of 8 or 16 query rows. A lane has a part of row lane / 4 of each eight.
template <int Dim, int Eights>
class WarpSoftmax {
  static constexpr int kUnits = (Dim == kAnyHeads ? 128 : Dim) / 8, kSums = kUnits * Eights / 2;

 public:
  /// Rows past `rows` repeat the last.
  VD_DEVICE WarpSoftmax(const AttentionArgs& args, const bf16* queries, int rows)
      : units_(args.dim / 8), scale_(args.score_scale * kLog2E) {
    const bf16* row =
        queries + lesser(lane_index() % 16, rows - 1) * args.head_pitch() + lane_index() / 16 * 8;
    VD_UNROLL
    for (int unit = 0; unit < kUnits; unit += 2)
      if (has(unit)) queries_[unit / 2] = ptx::load_matrices(row + unit * 8);
  }

  /// Takes in one block of two pages. Its rows after `last` may hold NaN, so that row stands in for them.
  /// Of the block, this lane's row of eight r sees the positions of `seen[r]`.
  VD_DEVICE void add(const bf16* block, int last, const Span (&seen)[Eights]) {
    const int lane = lane_index();
    float scores[4][4] = {};
    const bf16* keys[2] = {
        row_of(block, lesser(lane / 16 * 8 + lane % 8, last)) + lane / 8 % 2 * kUnitStride,
        row_of(block, lesser(lane / 16 * 8 + lane % 8 + 16, last)) + lane / 8 % 2 * kUnitStride};
    VD_UNROLL
    for (int unit = 0; unit < kUnits; unit += 2) {
      if (!has(unit)) continue;
      VD_UNROLL
      for (int page = 0; page < 2; ++page) {
        const ptx::Quad k = ptx::load_matrices(keys[page] + unit * kUnitStride);
        ptx::multiply_add(scores[2 * page], queries_[unit / 2], k.x, k.y);
        ptx::multiply_add(scores[2 * page + 1], queries_[unit / 2], k.z, k.w);
      }
    }
    uint32_t weights[4][2] = {};
    float fades[2] = {1, 1};
    VD_UNROLL
    for (int r = 0; r < Eights; ++r) fades[r] = weigh(scores, r, seen[r], weights);
    // The largest score seldom changes.
    if (ptx::any_lane(fades[0] != 1 || fades[1] != 1)) {
      VD_UNROLL
      for (int i = 0; i < kSums * 4; ++i) sums_[i / 4][i % 4] *= fades[i % 4 / 2 % Eights];
    }
    const bf16* value = row_of(block, lesser(lane, last)) + units_ * kUnitStride;
    VD_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      if (!has(unit)) continue;
      const ptx::Quad v = ptx::load_matrices_transposed(value + unit * kUnitStride);
      // With eight query rows, the MMA's other eight hold the sums of every second unit.
      const int lower = Eights == 2 ? 0 : unit % 2, upper = 1 - lower;
      float (&sum)[4] = sums_[unit * Eights / 2];
      ptx::multiply_add(sum, {weights[0][lower], weights[0][upper], weights[1][lower], weights[1][upper]},
                        v.x, v.y);
      ptx::multiply_add(sum, {weights[2][lower], weights[2][upper], weights[3][lower], weights[3][upper]},
                        v.z, v.w);
    }
  }

  /// Replaces a row of a block by a key and value that lie side by side.
  VD_DEVICE void patch(const bf16* block, int row, const bf16* key_and_value) const {
    auto* to = reinterpret_cast<ptx::Quad*>(const_cast<bf16*>(row_of(block, row)));
    if (const int unit = lane_index(); unit < 2 * units_)
      to[unit * kPageRows] = reinterpret_cast<const ptx::Quad*>(key_and_value)[unit];
    ptx::sync_warp();
  }

  /// Ends the softmax. For this lane's rows below `rows`, it calls `open(row, top, total)`, and then what
  /// that returns with `(col, pair)` for this lane's columns. `top` is the largest score, and neither
  /// the total nor the pairs have been divided by the total.
  template <class Open>
  VD_DEVICE void each_result(int rows, Open open) const {
    VD_UNROLL
    for (int r = 0; r < Eights; ++r) {
      const int row = lane_index() / 4 + 8 * r;
      const float total = combine_lanes<1, 4>(total_[r], Plus{});
      if (row >= rows) continue;
      const auto put = open(row, top_[r] * (1 / kLog2E), total);
      VD_UNROLL
      for (int unit = 0; unit < kUnits; ++unit) {
        const float (&sum)[4] = sums_[unit * Eights / 2];
        const int half = Eights == 2 ? r : unit % 2;
        if (has(unit)) put(unit * 8 + lane_index() % 4 * 2, Pair{sum[2 * half], sum[2 * half + 1]});
      }
    }
  }

 private:
  static constexpr int kUnitStride = kPageRows * 8;
  static constexpr float kLog2E = 1.44269504F;

  VD_DEVICE const bf16* row_of(const bf16* block, int row) const {
    return block + (row & -kPageRows) * 2 * 8 * units_ + (row & (kPageRows - 1)) * 8;
  }
  // Prompts pass their head size as a variable. Without a branch every few units, ptxas starts all the
  // loads at once and spills.
  VD_DEVICE bool has(int unit) const { return (Dim == kAnyHeads ? unit : unit & -4) < units_; }

  /// Returns the factor that brings the sums so far to the new largest score.
  VD_DEVICE float weigh(const float (&scores)[4][4], int r, Span seen, uint32_t (&weights)[4][2]) {
    const int first = lane_index() % 4 * 2 - seen.begin;
    float mine[8];
    VD_UNROLL
    for (int i = 0; i < 8; ++i) {
      const bool is_seen =
          static_cast<unsigned>(first + i / 2 * 8 + i % 2) < static_cast<unsigned>(seen.size);
      mine[i] = is_seen ? scores[i / 2][2 * r + i % 2] : -INFINITY;
    }
    const float largest = fmaxf(fmaxf(fmaxf(mine[0], mine[1]), fmaxf(mine[2], mine[3])),
                                fmaxf(fmaxf(mine[4], mine[5]), fmaxf(mine[6], mine[7])));
    const float top = fmaxf(top_[r], combine_lanes<1, 4>(largest, Largest{}) * scale_),
                fade = exp2f(top_[r] - top);
    const bool is_first = top_[r] == kVeryNegative;
    top_[r] = top;
    total_[r] *= fade;
    VD_UNROLL
    for (int i = 0; i < 8; i += 2) {
      const float even = exp2f(mine[i] * scale_ - top), odd = exp2f(mine[i + 1] * scale_ - top);
      total_[r] += even + odd;
      weights[i / 2][r] = pack_pair(even, odd);
    }
    return is_first ? 1 : fade;
  }

  int units_;
  float scale_;  // to powers of two
  ptx::Quad queries_[kUnits / 2] = {};
  float sums_[kSums][4] = {};
  float top_[2] = {kVeryNegative, kVeryNegative};
  float total_[2] = {};
};

template <int Dim>
class Attend {
  static constexpr int kBlocks = blocks_per_chunk(Dim);
  static constexpr int kChunkPositions = kBlocks * kBlockPositions;
  // A warp takes eight of a token's query heads, so more need two warps for each block.
  static constexpr int kBlockWarps = Dim == kAnyHeads ? 2 : 1, kPartials = kComputeWarps / kBlockWarps;
  static constexpr int kHeadPairs = (Dim == kAnyHeads ? 128 : Dim) / 2;

 public:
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
        aim_(aim(ptx::thread_index())) {}

  /// The warps take the blocks in turn, and their results are joined. `fresh` is the token's own key and
  /// value if the pages do not have them yet.
  VD_DEVICE void token(const bf16* queries, const bf16* fresh, Core::Stream<bf16>& pages, bf16* spare) const {
    const int partial = Core::warp() / kBlockWarps, first_head = Core::warp() % kBlockWarps * 8;
    const int heads = args_.group - first_head;
    WarpSoftmax<Dim, 1> softmax(args_, queries + (heads > 0 ? first_head * args_.head_pitch() : 0),
                                greater(heads, 1));
    pages.deal<kBlocks * kBlockWarps>(kPartials / kBlocks, [&](int index, const bf16* chunk, auto release) {
      const int skipped = Core::warp() % kBlocks * kBlockPositions,
                begin = begin_ + index * kChunkPositions + skipped;
      if (begin < end_) {
        const bf16* block = chunk + skipped * 2 * args_.dim;
        if (fresh != nullptr && position_ < begin + kBlockPositions)
          softmax.patch(block, position_ - begin, fresh);
        softmax.add(block, end_ - 1 - begin, {seen_by(args_, end_, position_, begin)});
      }
      release();
    });
    softmax.each_result(heads, [&](int head, float top, float total) {
      bf16* to = spare + (partial * args_.group + first_head + head) * args_.head_pitch();
      *reinterpret_cast<Pair*>(to + args_.dim) = {top, total};
      return [to](int col, Pair values) { store_pair(to + col, values.first, values.second); };
    });
    Core::sync();
    Core::each(args_.group * kHeadPairs,
               [&](int item) { join(spare, item, item < kComputeThreads ? aim_ : aim(item)); });
  }

  /// Several tokens. Each warp takes one chunk of queries, and goes through all the blocks.
  VD_DEVICE static void tokens(const AttentionArgs& args, const Piece& piece, Core::Stream<bf16>& queries,
                               Core::Stream<bf16>& pages, const Sink& out) {
    const int first_token = Core::warp() * args.tile_tokens();
    const int count = lesser(args.tile_tokens(), piece.queries.count - first_token);
    queries.deal_one([&](const bf16* tile, auto release) {
      WarpSoftmax<Dim, 2> softmax(args, tile, count * args.group);
      release();
      const int first = piece.position + first_token, end = piece.end, row = lane_index() / 4;
      const int positions[2] = {first + row / args.group, first + (row + 8) / args.group};
      VD_NO_UNROLL
      for (int chunk_begin = piece.begin; chunk_begin < first + count; chunk_begin += kChunkPositions) {
        const bf16* chunk = pages.front();
        VD_NO_UNROLL
        for (int begin = chunk_begin; begin < lesser(chunk_begin + kChunkPositions, first + count);
             begin += kBlockPositions)
          softmax.add(chunk + (begin - chunk_begin) * 2 * args.dim, end - 1 - begin,
                      {seen_by(args, end, positions[0], begin), seen_by(args, end, positions[1], begin)});
        pages.pop();
      }
      pages.skip_rest();
      out.write([&](const Writer& writer) {
        const AttentionResult result{args, piece, writer};
        softmax.each_result(count * args.group, [&](int query, float top, float total) {
          const int token = first_token + query / args.group, head = query % args.group;
          if (lane_index() % 4 == 0) result.put_weight(token, head, top, total);
          const float inverse = quotient(1, total);
          return [&, token, head, inverse](int col, Pair values) {
            result.put(token, head, col, values * inverse);
          };
        });
      });
    });
    pages.skip_rest();
  }

 private:
  /// What the query at `position` sees of the positions before `end`, counted from `origin`.
  VD_DEVICE static Span seen_by(const AttentionArgs& args, int end, int position, int origin) {
    const int begin = greater(0, position + 1 - args.window);
    return {begin - origin, greater(0, lesser(position + 1, end) - begin)};
  }

  // An item is a pair of columns of one head.
  VD_DEVICE static int head_of(int item) {
    return static_cast<int>(static_cast<unsigned>(item) / kHeadPairs);
  }
  VD_DEVICE static int col_of(int item) {
    return static_cast<int>(static_cast<unsigned>(item) % kHeadPairs * 2);
  }

  VD_DEVICE Sink::Aim aim(int item) const {
    return out_.aim(piece_.out_row, piece_.out_col + head_of(item) * args_.result_pitch() + col_of(item));
  }

  VD_DEVICE void join(const bf16* spare, int item, const Sink::Aim& to) const {
    const int dim = args_.dim, pitch = args_.group * args_.head_pitch(), col = col_of(item);
    if (col >= dim) return;
    const bf16* first = spare + head_of(item) * args_.head_pitch();
    Pair weights[kPartials], sum{0, 0};
    float top = kVeryNegative, total = 0;
    VD_UNROLL
    for (int warp = 0; warp < kPartials; ++warp) {
      weights[warp] = *reinterpret_cast<const Pair*>(first + warp * pitch + dim);
      top = fmaxf(top, weights[warp].first);
    }
    VD_UNROLL
    for (int warp = 0; warp < kPartials; ++warp) {
      const float fade = exponential(weights[warp].first - top);
      sum = sum + load_pair(first + warp * pitch + col) * fade;
      total += weights[warp].second * fade;
    }
    out_.put_pair(to, sum * quotient(1, total));
    if (args_.split && col == 0) out_.put_pair(to.row, to.col + dim, {top + logarithm(total), 0});
  }

  const AttentionArgs& args_;
  const Piece& piece_;
  const Sink& out_;
  int begin_, end_, position_;
  Sink::Aim aim_;  // of this thread's first item
};

}  // namespace vdcores::gpu
