// Attention's two products on tensor cores. The MMA's 16 rows are query heads, of one token or of several,
// and the weights stay in registers between the two.
#pragma once

#include "ops/attention/fp8_cache.h"
#include "ops/attention/records.h"
#include "runtime/cuda/compute_core.h"

namespace vdcores::gpu {

/// Positions that a warp takes at once, one for each lane.
constexpr int kBlockPositions = ptx::kWarpSize;

constexpr float kLog2E = 1.44269504F;
/// A row's scale follows its largest score only from afar, so that it seldom changes.
constexpr float kTopSlack = 8;

template <bool Fp8>
VD_DEVICE ptx::Quad in_bf16(ptx::Quad loaded, fp8_cache::Part part) {
  const auto widened = [&](uint32_t word) {
    return ptx::multiply_pairs(fp8_cache::patterns_of(word, part), both_halves(formats::Fp8::kShift));
  };
  return Fp8 ? ptx::Quad{widened(loaded.x), widened(loaded.y), widened(loaded.z), widened(loaded.w)} : loaded;
}

/// What the query at `position` sees of the positions before `end`, counted from `origin`.
VD_DEVICE Span seen_by(const AttentionArgs& args, int end, int position, int origin) {
  const int begin = greater(0, position + 1 - args.window);
  return {begin - origin, greater(0, lesser(position + 1, end) - begin)};
}

struct JoinedPair {
  Pair sum;
  float top, total;
};

/// Joins two columns of the sums that `Count` warps have left `pitch` apart, each with its top and total
/// after `dim` columns.
template <int Count>
VD_DEVICE JoinedPair joined(const bf16* first, int pitch, int dim, int col) {
  Pair weights[Count], sum{0, 0};
  float top = kVeryNegative, total = 0;
  VD_UNROLL
  for (int warp = 0; warp < Count; ++warp) {
    weights[warp] = *reinterpret_cast<const Pair*>(first + warp * pitch + dim);
    top = fmaxf(top, weights[warp].first);
  }
  VD_UNROLL
  for (int warp = 0; warp < Count; ++warp) {
    const float fade = exponential(weights[warp].first - top);
    sum = sum + load_pair(first + warp * pitch + col) * fade;
    total += weights[warp].second * fade;
  }
  return {sum, top, total};
}

/// One warp's running softmax of 8 or 16 query rows. A lane has a part of row lane / 4 of each eight.
template <int Dim, int Eights, bool Fp8>
class WarpSoftmax {
  static constexpr int kUnits = (Dim == kAnyHeads ? 128 : Dim) / 8, kSums = kUnits * Eights / 2;
  using Scores = float[2][2][4];  // for each page of a block, and each eight of its positions

 public:
  /// Rows past `rows` repeat the last.
  VD_DEVICE WarpSoftmax(const AttentionArgs& args, const bf16* queries, int rows)
      : units_(args.dim / 8),
        scale_(args.score_scale * kLog2E),
        query_row_(queries + lesser(lane_index() % 16, rows - 1) * args.head_pitch() +
                   lane_index() / 16 * 8) {
    VD_UNROLL
    for (int unit = 0; unit < kUnits; unit += 2)
      if (kHoldsQueries && has(unit)) queries_[unit / 2] = ptx::load_matrices(query_row_ + unit * 8);
  }

  /// Takes in one block of two pages. Its rows after `last` may hold NaN, so that row stands in for them.
  /// Of the block, this lane's row of eight r sees the positions of `seen[r]`.
  VD_DEVICE void add(const bf16* block, int last, const Span (&seen)[Eights]) {
    const int lane = lane_index();
    Scores scores = {};
    const bf16* keys[2] = {
        row_of(block, lesser(lane / 16 * 8 + lane % 8, last)) + lane / 8 % 2 * kUnitStride,
        row_of(block, lesser(lane / 16 * 8 + lane % 8 + 16, last)) + lane / 8 % 2 * kUnitStride};
    VD_UNROLL
    for (int unit = 0; unit < kUnits; unit += 2) {
      if (!has(unit)) continue;
      const ptx::Quad q = kHoldsQueries ? queries_[unit / 2] : ptx::load_matrices(query_row_ + unit * 8);
      VD_UNROLL
      for (int page = 0; page < 2; ++page) {
        const ptx::Quad k =
            in_bf16<Fp8>(ptx::load_matrices(keys[page] + unit * kUnitStride), fp8_cache::kKey);
        ptx::multiply_add(scores[page][0], q, k.x, k.y);
        ptx::multiply_add(scores[page][1], q, k.z, k.w);
      }
    }
    fade_sums(weigh(scores, [&](int r, int position) {
      return static_cast<unsigned>(position - seen[r].begin) < static_cast<unsigned>(seen[r].size);
    }));
    uint32_t weights[4][2];
    pack(scores, weights);
    const bf16* value = row_of(block, lesser(lane, last)) + (Fp8 ? 0 : units_ * kUnitStride);
    VD_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      if (!has(unit)) continue;
      const ptx::Quad v =
          in_bf16<Fp8>(ptx::load_matrices_transposed(value + unit * kUnitStride), fp8_cache::kValue);
      // With eight query rows, the MMA's other eight hold the sums of every second unit.
      const int lower = Eights == 2 ? 0 : unit % 2, upper = 1 - lower;
      float (&sum)[4] = sums_[unit * Eights / 2];
      ptx::multiply_add(sum, {weights[0][lower], weights[0][upper], weights[1][lower], weights[1][upper]},
                        v.x, v.y);
      ptx::multiply_add(sum, {weights[2][lower], weights[2][upper], weights[3][lower], weights[3][upper]},
                        v.z, v.w);
    }
  }

  /// Takes in `chunks` chunks of `Blocks` blocks, which every row of all four warps sees whole. They share
  /// one read of them. The tensor cores add a block's values while the warps weigh the next, which takes two
  /// slots.
  template <int Blocks>
  VD_DEVICE void add_as_warpgroup(Core::Stream<bf16>& pages, int chunks) {
    const auto await_chunk = [&] {
      const bf16* chunk = pages.front();
      if (!pages.comes_in_bulk()) ptx::fence_async_shared();
      return chunk;
    };
    const auto sees_all = [](int /*r*/, int /*position*/) { return true; };
    Scores scores;
    uint32_t weights[4][2];
    const bf16* block = await_chunk();
    start_scores(block, scores);
    ptx::warpgroup_wait<0>();
    fence(scores);
    fade_sums(weigh(scores, sees_all));
    pack(scores, weights);
    VD_NO_UNROLL
    for (unsigned next = 1; next < static_cast<unsigned>(chunks * Blocks); ++next) {
      const bf16* weighed = block;
      Loan loan = next % Blocks == 0 ? pages.lend() : Loan();
      block = next % Blocks == 0 ? await_chunk() : block + 2 * kPageElements;
      start_scores(block, scores);
      start_values(weighed, weights);
      ptx::warpgroup_wait<1>();
      fence(scores);
      const Fades fades = weigh(scores, sees_all);
      fence(scores);  // or they are weighed after the wait
      await_values();
      loan.end();
      fade_sums(fades);
      pack(scores, weights);
    }
    start_values(block, weights);
    await_values();
    pages.lend().end();
  }

  /// Replaces a row of a block by a key and value, in the form that the cache has.
  VD_DEVICE void patch(const bf16* block, int row, const bf16* key_and_value) const {
    auto* to = reinterpret_cast<ptx::Quad*>(const_cast<bf16*>(row_of(block, row)));
    if (const int unit = lane_index(); unit < kParts * units_)
      to[unit * kPageRows] = reinterpret_cast<const ptx::Quad*>(key_and_value)[unit];
    ptx::sync_warp();
  }

  /// Ends the softmax. For this lane's rows below `rows`, it calls `open(row, col, top, total)`, and then
  /// what that returns with `(offset, pair)` for every eighth column from `col` on. `top` is near the largest
  /// score, and the pairs have not been divided by the total.
  template <class Open>
  VD_DEVICE void each_result(int rows, Open open) const {
    VD_UNROLL
    for (int r = 0; r < Eights; ++r) {
      const int row = lane_index() / 4 + 8 * r;
      const float total = combine_lanes<1, 4>(total_[r], Plus{});
      if (row >= rows) continue;
      const auto put = open(row, lane_index() % 4 * 2, top_[r] * (1 / kLog2E), total);
      VD_UNROLL
      for (int unit = 0; unit < kUnits; ++unit) {
        const float (&sum)[4] = sums_[unit * Eights / 2];
        const int half = Eights == 2 ? r : unit % 2;
        if (has(unit)) put(unit * 8, Pair{sum[2 * half], sum[2 * half + 1]});
      }
    }
  }

 private:
  /// Where registers are fewer, one token's queries are read again for each block, and must stay where they
  /// are.
  static constexpr bool kHoldsQueries = Eights == 2 || ptx::kWarpgroupsPassRegisters;
  static constexpr int kUnitStride = kPageRows * 8, kUnitStrideBytes = kUnitStride * sizeof(bf16);
  static constexpr int kPageElements = kPageRows * 2 * Dim;
  static constexpr int kParts = Fp8 ? 1 : 2;  // in which a row has its key and value

  VD_DEVICE const bf16* row_of(const bf16* block, int row) const {
    return block + (row & -kPageRows) * kParts * 8 * units_ + (row & (kPageRows - 1)) * 8;
  }
  // Prompts pass their head size as a variable. Without a branch every few units, ptxas starts all the
  // loads at once and spills.
  VD_DEVICE bool has(int unit) const { return (Dim == kAnyHeads ? unit : unit & -4) < units_; }

  VD_DEVICE static void fence(Scores& scores) {
    ptx::warpgroup_fence(scores[0]), ptx::warpgroup_fence(scores[1]);
  }

  VD_DEVICE void start_scores(const bf16* block, Scores& scores) const {
    VD_UNROLL
    for (int i = 0; i < 16; ++i) scores[i / 8][i / 4 % 2][i % 4] = 0;
    fence(scores);
    ptx::warpgroup_begin();
    VD_UNROLL
    for (int step = 0; step < kUnits; ++step)
      ptx::warpgroup_multiply_add<kPageRows, false>(
          scores[step % 2], queries_[step / 2],
          {block + step % 2 * kPageElements, kUnitStrideBytes, 8 * kUnitBytes}, step / 2);
    ptx::warpgroup_commit();
  }

  VD_DEVICE void start_values(const bf16* block, const uint32_t (&weights)[4][2]) {
    ptx::warpgroup_fence(sums_);
    ptx::warpgroup_begin();
    VD_UNROLL
    for (int page = 0; page < 2; ++page)
      ptx::warpgroup_multiply_add<Dim, true>(
          sums_,
          {weights[2 * page][0], weights[2 * page][1], weights[2 * page + 1][0], weights[2 * page + 1][1]},
          {block + page * kPageElements + kUnits * kUnitStride, 8 * kUnitBytes, kUnitStrideBytes});
    ptx::warpgroup_commit();
  }

  VD_DEVICE void await_values() {
    ptx::warpgroup_wait<0>();
    ptx::warpgroup_fence(sums_);
  }

  /// For each eight, what brings the sums so far to the scale of the latest weights.
  struct Fades {
    float of[2] = {1, 1};
  };

  VD_DEVICE void fade_sums(const Fades& fades) {
    if (!ptx::any_lane(fades.of[0] != 1 || fades.of[1] != 1)) return;
    VD_UNROLL
    for (int i = 0; i < kSums * 4; ++i) sums_[i / 4][i % 4] *= fades.of[i % 4 / 2 % Eights];
  }

  VD_DEVICE static void pack(const Scores& weights, uint32_t (&pairs)[4][2]) {
    VD_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int r = i % 2;
      const float (&four)[4] = weights[i / 4][i / 2 % 2];
      pairs[i / 2][r] = r < Eights ? pack_pair(four[2 * r], four[2 * r + 1]) : 0;
    }
  }

  /// Turns scores into weights. `is_seen(r, position)` masks.
  template <class IsSeen>
  VD_DEVICE Fades weigh(Scores& scores, IsSeen is_seen) {
    Fades fades;
    VD_UNROLL
    for (int r = 0; r < Eights; ++r) fades.of[r] = weigh_row(scores, r, is_seen);
    return fades;
  }

  template <class IsSeen>
  VD_DEVICE float weigh_row(Scores& scores, int r, IsSeen is_seen) {
    float mine[8];
    VD_UNROLL
    for (int i = 0; i < 8; ++i)
      mine[i] = is_seen(r, lane_index() % 4 * 2 + i / 2 * 8 + i % 2) ? scores[i / 4][i / 2 % 2][2 * r + i % 2]
                                                                     : -INFINITY;
    const float largest = fmaxf(fmaxf(fmaxf(mine[0], mine[1]), fmaxf(mine[2], mine[3])),
                                fmaxf(fmaxf(mine[4], mine[5]), fmaxf(mine[6], mine[7])));
    const float highest = combine_lanes<1, 4>(largest, Largest{}) * scale_;
    const float top = highest > top_[r] + kTopSlack ? highest : top_[r], fade = exp2f(top_[r] - top);
    const bool is_first = top_[r] == kVeryNegative;
    top_[r] = top;
    total_[r] *= fade;
    VD_UNROLL
    for (int i = 0; i < 8; i += 2) {
      const float even = exp2f(mine[i] * scale_ - top), odd = exp2f(mine[i + 1] * scale_ - top);
      total_[r] += even + odd;
      scores[i / 4][i / 2 % 2][2 * r] = even, scores[i / 4][i / 2 % 2][2 * r + 1] = odd;
    }
    return is_first ? 1 : fade;
  }

  int units_;
  float scale_;  // to powers of two
  const bf16* query_row_;
  ptx::Quad queries_[kUnits / 2] = {};
  float sums_[kSums][4] = {};
  float top_[2] = {kVeryNegative, kVeryNegative};
  float total_[2] = {};
};

}  // namespace vdcores::gpu
