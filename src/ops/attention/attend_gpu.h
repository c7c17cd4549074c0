// Attention on tensor cores. The MMA's 16 rows are query heads, of one token or of several, and the
// weights stay in registers between the two products.
#pragma once

#include "ops/attention/result.h"
#include "runtime/cuda/compute_core.h"

namespace vdcores::gpu {

/// Positions that a warp takes at once, one for each lane.
constexpr int kBlockPositions = ptx::kWarpSize;

/// Blocks in a chunk of 16 KB.
VD_SHARED constexpr int blocks_per_chunk(int max_dim) { return 128 / max_dim; }

/// One warp's running softmax of 16 query rows. A lane has parts of rows lane / 4 and lane / 4 + 8.
template <int MaxDim>
class WarpSoftmax {
  static constexpr int kUnits = MaxDim / 8;

 public:
  /// Rows past `rows` repeat the last.
  VD_DEVICE WarpSoftmax(const AttentionArgs& args, const bf16* queries, int rows)
      : units_(args.dim / 8), scale_(args.score_scale) {
    const bf16* row =
        queries + lesser(lane_index() % 16, rows - 1) * args.head_pitch() + lane_index() / 16 * 8;
    VD_UNROLL
    for (int unit = 0; unit < kUnits; unit += 2)
      if (unit < units_) queries_[unit / 2] = ptx::load_matrices(row + unit * 8);
  }

  /// Takes in one block. `mine` is this lane's position: its key and then its value, in units that lie
  /// `stride` elements apart. Of the block, row r of this lane sees the positions of `seen[r]`.
  VD_DEVICE void add(const bf16* mine, int stride, const Span (&seen)[2]) {
    float scores[4][4] = {};
    VD_UNROLL
    for (int unit = 0; unit < kUnits; unit += 2) {
      if (unit >= units_) continue;
      const ptx::Quad low = ptx::load_matrices(mine + unit * stride),
                      high = ptx::load_matrices(mine + (unit + 1) * stride);
      ptx::multiply_add(scores[0], queries_[unit / 2], low.x, high.x);
      ptx::multiply_add(scores[1], queries_[unit / 2], low.y, high.y);
      ptx::multiply_add(scores[2], queries_[unit / 2], low.z, high.z);
      ptx::multiply_add(scores[3], queries_[unit / 2], low.w, high.w);
    }
    uint32_t weights[4][2];
    VD_UNROLL
    for (int r = 0; r < 2; ++r) weigh(scores, r, seen[r], weights);
    const bf16* value = mine + units_ * stride;
    VD_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      if (unit >= units_) continue;
      const ptx::Quad v = ptx::load_matrices_transposed(value + unit * stride);
      ptx::multiply_add(sums_[unit], {weights[0][0], weights[0][1], weights[1][0], weights[1][1]}, v.x, v.y);
      ptx::multiply_add(sums_[unit], {weights[2][0], weights[2][1], weights[3][0], weights[3][1]}, v.z, v.w);
    }
  }

  /// Ends the softmax. It is warp-wide, and comes before `each_result`.
  VD_DEVICE void finish() {
    VD_UNROLL
    for (float& total : total_) total = combine_lanes<1, 4>(total, Plus{});
  }

  /// For this lane's rows below `rows`, calls `open(row, top, total)`, and then what that returns with
  /// `(col, pair)` for this lane's columns.
  template <class Open>
  VD_DEVICE void each_result(int rows, Open open) const {
    VD_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int row = lane_index() / 4 + 8 * r;
      if (row >= rows) continue;
      const auto put = open(row, top_[r], total_[r]);
      const float inverse = total_[r] == 0 ? 0 : quotient(1, total_[r]);
      VD_UNROLL
      for (int unit = 0; unit < kUnits; ++unit)
        if (unit < units_)
          put(unit * 8 + lane_index() % 4 * 2, Pair{sums_[unit][2 * r], sums_[unit][2 * r + 1]} * inverse);
    }
  }

 private:
  VD_DEVICE void weigh(const float (&scores)[4][4], int r, Span seen, uint32_t (&weights)[4][2]) {
    float mine[8], top = top_[r];
    VD_UNROLL
    for (int i = 0; i < 8; ++i) {
      const auto offset = static_cast<unsigned>(i / 2 * 8 + lane_index() % 4 * 2 + i % 2 - seen.begin);
      mine[i] = offset < static_cast<unsigned>(seen.size) ? scores[i / 2][2 * r + i % 2] * scale_
                                                          : 2 * kVeryNegative;
      top = fmaxf(top, mine[i]);
    }
    top = combine_lanes<1, 4>(top, Largest{});
    const float fade = exponential(top_[r] - top);
    top_[r] = top;
    total_[r] *= fade;
    VD_UNROLL
    for (int i = 0; i < 8; i += 2) {
      const float first = exponential(mine[i] - top), second = exponential(mine[i + 1] - top);
      total_[r] += first + second;
      weights[i / 2][r] = pack_pair(first, second);
    }
    VD_UNROLL
    for (float (&sum)[4] : sums_) sum[2 * r] *= fade, sum[2 * r + 1] *= fade;
  }

  int units_;
  float scale_;
  ptx::Quad queries_[kUnits / 2] = {};
  float sums_[kUnits][4] = {};
  float top_[2] = {kVeryNegative, kVeryNegative};
  float total_[2] = {};
};

template <int MaxDim>
class Attend {
  static constexpr int kBlocks = blocks_per_chunk(MaxDim);
  static constexpr int kChunkPositions = kBlocks * kBlockPositions;
  static constexpr int kPageStride = kPageRows * 8;

 public:
  /// What `token` needs at `spare`.
  VD_SHARED static int spare_elements(const AttentionArgs& args) {
    return kComputeWarps * args.group * args.head_pitch();
  }

  /// One token. The warps take the blocks in turn, and their results are joined. `fresh` is the token's
  /// own key and value if the pages do not have them yet.
  VD_DEVICE static void token(Core& core, const AttentionArgs& args, const Piece& piece, const bf16* queries,
                              const bf16* fresh, Core::Stream<bf16>& pages, bf16* spare, const Sink& out) {
    WarpSoftmax<MaxDim> softmax(args, queries, args.group);
    pages.deal<kBlocks>(kComputeWarps / kBlocks, [&](int index, const bf16* chunk, auto release) {
      const int chunk_begin = piece.begin + index * kChunkPositions;
      const int begin = chunk_begin + Core::warp() % kBlocks * kBlockPositions;
      if (begin < piece.end) {
        // Lanes past the end repeat the last position: the rest of a page may hold NaN.
        const int position = lesser(begin + lane_index(), piece.end - 1);
        const bool is_fresh = fresh != nullptr && position == piece.position;
        const Span seen = seen_by(args, piece, piece.position, begin);
        softmax.add(is_fresh ? fresh : row_of(args, chunk, position - chunk_begin),
                    is_fresh ? 8 : kPageStride, {seen, seen});
      }
      release();
    });
    softmax.finish();
    softmax.each_result(args.group, [&](int head, float top, float total) {
      bf16* to = spare + (Core::warp() * args.group + head) * args.head_pitch();
      if (lane_index() % 4 == 0) *reinterpret_cast<Pair*>(to + args.dim) = {top, total};
      return [to](int col, Pair values) { store_pair(to + col, values.first, values.second); };
    });
    core.sync();
    join_warps(args, piece, spare, out);
  }

  /// Several tokens. Each warp takes one chunk of queries, and goes through all the blocks.
  VD_DEVICE static void tokens(const AttentionArgs& args, const Piece& piece, Core::Stream<bf16>& queries,
                               Core::Stream<bf16>& pages, const Sink& out) {
    const int first_token = Core::warp() * args.tile_tokens();
    const int count = lesser(args.tile_tokens(), piece.queries.count - first_token);
    queries.deal<1>(kComputeWarps, [&](int /*index*/, const bf16* tile, auto release) {
      WarpSoftmax<MaxDim> softmax(args, tile, count * args.group);
      release();
      const int first = piece.position + first_token, row = lane_index() / 4;
      const int positions[2] = {first + row / args.group, first + (row + 8) / args.group};
      VD_NO_UNROLL
      for (int chunk_begin = piece.begin; chunk_begin < first + count; chunk_begin += kChunkPositions) {
        const bf16* chunk = pages.front();
        VD_NO_UNROLL
        for (int begin = chunk_begin; begin < lesser(chunk_begin + kChunkPositions, first + count);
             begin += kBlockPositions)
          softmax.add(row_of(args, chunk, lesser(begin + lane_index(), piece.end - 1) - chunk_begin),
                      kPageStride,
                      {seen_by(args, piece, positions[0], begin), seen_by(args, piece, positions[1], begin)});
        pages.pop();
      }
      pages.skip_rest();
      softmax.finish();
      out.write([&](const Writer& writer) {
        const AttentionResult result{args, piece, writer};
        softmax.each_result(count * args.group, [&](int query, float top, float total) {
          const int token = first_token + query / args.group, head = query % args.group;
          if (lane_index() % 4 == 0) result.put_weight(token, head, top, total);
          return [&, token, head](int col, Pair values) { result.put(token, head, col, values); };
        });
      });
    });
    pages.skip_rest();
  }

 private:
  VD_DEVICE static const bf16* row_of(const AttentionArgs& args, const bf16* chunk, int row) {
    return chunk + (row & -kPageRows) * 2 * args.dim + (row & (kPageRows - 1)) * 8;
  }

  /// What the query at `position` sees of the piece, counted from `origin`.
  VD_DEVICE static Span seen_by(const AttentionArgs& args, const Piece& piece, int position, int origin) {
    const int begin = greater(0, position + 1 - args.window);
    return {begin - origin, greater(0, lesser(position + 1, piece.end) - begin)};
  }

  VD_DEVICE static void join_warps(const AttentionArgs& args, const Piece& piece, const bf16* spare,
                                   const Sink& out) {
    const int dim = args.dim, warp_pitch = args.group * args.head_pitch();
    out.write([&](const Writer& writer) {
      const AttentionResult result{args, piece, writer};
      Core::each(args.group * (MaxDim / 2), [&](int item) {
        const int head = item / (MaxDim / 2), col = item % (MaxDim / 2) * 2;
        if (col >= dim) return;
        const bf16* first = spare + head * args.head_pitch();
        Pair weights[kComputeWarps], sum{0, 0};
        float top = kVeryNegative, total = 0;
        VD_UNROLL
        for (int warp = 0; warp < kComputeWarps; ++warp) {
          weights[warp] = *reinterpret_cast<const Pair*>(first + warp * warp_pitch + dim);
          top = fmaxf(top, weights[warp].first);
        }
        VD_UNROLL
        for (int warp = 0; warp < kComputeWarps; ++warp) {
          const float weight = weights[warp].second * exponential(weights[warp].first - top);
          sum = sum + load_pair(first + warp * warp_pitch + col) * weight;
          total += weight;
        }
        result.put(0, head, col, sum * quotient(1, total));
        if (col == 0) result.put_weight(0, head, top, total);
      });
    });
  }
};

}  // namespace vdcores::gpu
