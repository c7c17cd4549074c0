// Attention's two products on tensor cores. The MMA's 16 rows are query heads, of one token or of several,
// and the weights stay in registers between the two.
#pragma once

#include "ops/attention/fp8_cache.h"
#include "ops/attention/records.h"
#include "ops/formats/sums.h"
#include "runtime/cuda/compute_core.h"

namespace vdcores::gpu {

/// Positions that a warp takes at once, one for each lane.
constexpr int kBlockPositions = ptx::kWarpSize;

constexpr float kLog2E = 1.44269504F;
/// Floats are as precise at any size, so a row's scale follows its largest score only from afar: by so many
/// powers of two.
constexpr int kTopSlack = 32;

/// Keys or values as the tensor cores take them. From fp8 they are `formats::Fp8::kShift` too small.
template <bool Fp8>
VD_DEVICE ptx::Quad patterns_of(ptx::Quad loaded, fp8_cache::Part part) {
  const auto of = [&](uint32_t word) { return Fp8 ? fp8_cache::patterns_of(word, part) : word; };
  return {of(loaded.x), of(loaded.y), of(loaded.z), of(loaded.w)};
}

/// In elements: from a unit of a position's key to the next, and to that of its value.
constexpr int kUnitStride = kPageRows * 8;
template <bool Fp8>
constexpr int kToValue = Fp8 ? 0 : kHalfPageRows * 8;

/// Where a position's key begins, in pages that follow one another.
template <bool Fp8>
VD_DEVICE const bf16* key_in(const bf16* pages, int position, int dim) {
  constexpr int kTogether = Fp8 ? kPageRows : kHalfPageRows;
  return pages + (position & -kTogether) * (Fp8 ? 1 : 2) * dim + (position & (kTogether - 1)) * 8;
}

/// What the query at `position` sees of the positions before `end`, counted from `origin`.
VD_DEVICE Span seen_by(const AttentionArgs& args, int end, int position, int origin) {
  const int begin = greater(0, position + 1 - args.window);
  return {begin - origin, greater(0, lesser(position + 1, end) - begin)};
}

/// The sums that `Count` warps have left `pitch` apart, each with its top and total after `dim` columns.
template <int Count>
struct Partials {
  VD_DEVICE Partials(const bf16* first, int pitch, int dim) : first(first), pitch(pitch) {
    Pair weights[Count];
    VD_UNROLL
    for (int warp = 0; warp < Count; ++warp) {
      weights[warp] = *reinterpret_cast<const Pair*>(first + warp * pitch + dim);
      top = fmaxf(top, weights[warp].first);
    }
    VD_UNROLL
    for (int warp = 0; warp < Count; ++warp) {
      fades[warp] = exponential(weights[warp].first - top);
      total += weights[warp].second * fades[warp];
    }
  }

  /// Of two columns.
  VD_DEVICE Pair sum(int col) const {
    Pair all{0, 0};
    VD_UNROLL
    for (int warp = 0; warp < Count; ++warp) all = all + load_pair(first + warp * pitch + col) * fades[warp];
    return all;
  }

  const bf16* first;
  int pitch;
  float fades[Count], top = kVeryNegative, total = 0;
};

/// Lets the two warpgroups start products in turn, so that the tensor cores work for one while the other
/// weighs. Left alone, they fall into step and then wait together. Both must take the same number of turns.
class Alternation {
 public:
  /// For a warpgroup that works alone.
  Alternation() = default;
  VD_DEVICE explicit Alternation(int warpgroup) : mine_(kFirstBarrier + warpgroup) {}

  /// Waits for the first turn.
  VD_DEVICE void begin() const {
    if (mine_ > kFirstBarrier) pass(false);
    await();
  }
  VD_DEVICE void await() const {
    if (mine_ != 0) ptx::warpgroup_await_turn(mine_);
  }
  VD_DEVICE void pass(bool was_last) const {
    if (mine_ > kFirstBarrier ? !was_last : mine_ != 0) ptx::warpgroup_give_turn(mine_ ^ 1);
  }

 private:
  static constexpr int kFirstBarrier = 4;
  int mine_ = 0;
};

/// The last blocks of a prompt's piece, of which its rows see only a part.
struct Diagonal {
  static constexpr int kWhole = 1 << 16;

  int blocks = 0;
  // Both count from the start of the last block.
  int end = kWhole;
  int seen[2] = {kWhole, kWhole};  // by this lane's row of each eight
};

/// One warp's running softmax of 8 or 16 query rows. A lane has a part of row lane / 4 of each eight. It
/// keeps the sums of up to `MostUnits` units, which is half of a head of 256.
template <int Dim, int Eights, bool Fp8, int MostUnits = 16>
class WarpSoftmax {
  static constexpr int kUnits = (Dim == kAnyHeads ? 128 : Dim) / 8, kOwnUnits = lesser(kUnits, MostUnits);
  static constexpr int kSums = kOwnUnits * Eights / 2;
  template <int Halves>
  using Scores = float[Halves][4];  // by half of a page
  template <int Pages>
  using Weights = uint32_t[Pages][2][2];  // by page, eight of its positions, and eight of the queries

 public:
  using BlockScores = Scores<4>;

  VD_DEVICE explicit WarpSoftmax(const AttentionArgs& args, int first_col = 0)
      : units_(args.dim / 8), first_unit_(first_col / 8), scale_(args.score_scale * kLog2E * kRest) {}

  /// Rows past `rows` repeat the last.
  VD_DEVICE void take_queries(const bf16* queries, int rows, int pitch) {
    query_row_ = queries + lesser(lane_index() % 16, rows - 1) * pitch + lane_index() / 16 * 8;
    VD_UNROLL
    for (int unit = 0; unit < kUnits; unit += 2)
      if (kHoldsQueries && has(unit)) queries_[unit / 2] = load_queries(unit);
  }

  /// Takes in one block of two pages. Its rows after `last` may hold NaN, so that row stands in for them.
  /// Of the block, this lane's row of eight r sees the positions of `seen[r]`.
  VD_DEVICE void add(const bf16* block, int last, const Span (&seen)[Eights]) {
    const int lane = lane_index();
    BlockScores scores = {};
    score(lane, scores, block, last, seen);
    add_scored(lane, scores, block, last);
  }

  /// The half of `add` that depends on no other block. The scores begin as zeros.
  VD_DEVICE void score(int lane, BlockScores& scores, const bf16* block, int last,
                       const Span (&seen)[Eights]) const {
    const bf16* keys[2] = {
        row_of(block, lesser(lane / 16 * 8 + lane % 8, last)) + lane / 8 % 2 * kUnitStride,
        row_of(block, lesser(lane / 16 * 8 + lane % 8 + 16, last)) + lane / 8 % 2 * kUnitStride};
    VD_UNROLL
    for (int unit = 0; unit < kUnits; unit += 2) {
      if (!has(unit)) continue;
      const ptx::Quad q = kHoldsQueries ? queries_[unit / 2] : load_queries(unit);
      VD_UNROLL
      for (int page = 0; page < 2; ++page) {
        const ptx::Quad k =
            patterns_of<Fp8>(ptx::load_matrices(keys[page] + unit * kUnitStride), fp8_cache::kKey);
        ptx::multiply_add(scores[2 * page], q, k.x, k.y);
        ptx::multiply_add(scores[2 * page + 1], q, k.z, k.w);
      }
    }
    mask(scores, seen);
  }

  VD_DEVICE void add_scored(int lane, const BlockScores& scores, const bf16* block, int last) {
    const Fades fades = follow_largest(scores);
    Weights<2> weights;
    weigh(scores, weights, total_);
    fade_sums(fades);
    VD_UNROLL
    for (int i = 0; Fp8 && i < 4 * Eights; ++i) {
      uint32_t& pair = weights[i % 2][i / 2 % 2][i / 4];
      pair = ptx::multiply_pairs(pair, both_halves(kBoost));
    }
    const bf16* value = row_of(block, lesser(lane, last)) + kToValue<Fp8> + first_unit_ * kUnitStride;
    VD_UNROLL
    for (int unit = 0; unit < kOwnUnits; ++unit) {
      if (!has(unit)) continue;
      const ptx::Quad v =
          patterns_of<Fp8>(ptx::load_matrices_transposed(value + unit * kUnitStride), fp8_cache::kValue);
      // With eight query rows, the MMA's other eight hold the sums of every second unit.
      const int lower = Eights == 2 ? 0 : unit % 2;
      float (&sum)[4] = sums_[unit * Eights / 2];
      ptx::multiply_add(sum, operand(weights[0], lower), v.x, v.y);
      ptx::multiply_add(sum, operand(weights[1], lower), v.z, v.w);
    }
  }

  /// Takes in `chunks` chunks of `Blocks` blocks of `Pages`, which all rows see whole up to the `diagonal`.
  /// The four warps share one read of them, which takes two slots. The sums get the bits that `add` would
  /// give them.
  template <int Pages, int Blocks>
  VD_DEVICE void add_as_warpgroup(Core::Stream<bf16>& pages, int chunks, const Diagonal& diagonal,
                                  Alternation turns) {
    const bool needs_fence = !pages.comes_in_bulk();
    Scores<2 * Pages> scores;
    Weights<Pages> weights;
    unsigned left = chunks * Blocks - 1;
    const auto to_last_block = [&] { return static_cast<int>(left) * Pages * kPageRows; };
    const auto await_scores = [&] {
      await_products(scores);
      if (static_cast<int>(left) < diagonal.blocks) [[unlikely]]
        mask(scores, {{0, greater(0, diagonal.seen[0] + to_last_block())},
                      {0, greater(0, diagonal.seen[1] + to_last_block())}});
    };
    turns.begin();
    const bf16* block = pages.front();
    if (needs_fence) ptx::fence_async_shared();
    start_scores(block, scores);
    turns.pass(left == 0);
    await_scores();
    fade_sums(follow_largest(scores));
    Loan loan;
    VD_NO_UNROLL
    while (true) {
      // The next block is found among the weights, and only a late one is waited for.
      const bool ends_chunk = left % Blocks == 0;
      loan = ends_chunk ? pages.lend() : Loan();
      const bf16* next = ends_chunk ? pages.landed() : block + Pages * kPageElements;
      const bool has_come = !ends_chunk || pages.has_come();
      if (!weigh_by_old_tops(scores, weights)) [[unlikely]] {
        add_alone<Pages>(block, diagonal, to_last_block());
        VD_UNROLL
        for (int i = 0; i < 4 * Pages; ++i) weights[i / 4][i / 2 % 2][i % 2] = 0;
      }
      if (left == 0) break;
      if (!has_come) [[unlikely]]
        pages.front();
      if (needs_fence) [[unlikely]]
        ptx::fence_async_shared();
      turns.await();
      start_values(block, weights);
      start_scores(block = next, scores);
      turns.pass(--left == 0);
      ptx::warpgroup_wait<1>();
      loan.end();
      await_scores();
    }
    start_values(block, weights, lesser(Pages, diagonal.end / kPageRows));
    await_products(scores);
    loan.end();
  }

  /// Replaces those of `rows` that lie in a block by keys and values that are `pitch` apart.
  VD_DEVICE void patch(const bf16* block, Span rows, const bf16* fresh, int pitch) const {
    constexpr int kAtOnce = 4, kStep = 4 / kParts;
    const int lane = lane_index(), part = lane / 8 % kParts, own = lane / 8 / kParts, units = units_ - own;
    VD_NO_UNROLL
    for (int row = greater(rows.begin, 0) + lane % 8; row < lesser(rows.end(), kBlockPositions); row += 8) {
      auto* to = reinterpret_cast<ptx::Quad*>(const_cast<bf16*>(row_of(block, row))) +
                 lane / 8 * (kPageRows / kParts);
      const auto* from =
          reinterpret_cast<const ptx::Quad*>(fresh + (row - rows.begin) * pitch) + part * units_ + own;
      VD_UNROLL
      for (int first = 0; first < kUnits; first += kStep * kAtOnce) {
        const auto each_unit = [&](auto f) {
          VD_UNROLL
          for (int i = 0; i < kAtOnce; ++i)
            if (const int unit = first + kStep * i; unit < (Dim == kAnyHeads ? units : kUnits)) f(i, unit);
        };
        ptx::Quad held[kAtOnce] = {};
        each_unit([&](int i, int unit) { held[i] = from[unit]; });
        each_unit([&](int i, int unit) { to[unit * kPageRows] = held[i]; });
      }
    }
    ptx::sync_warp();
  }

  /// Divides the sums by their total, so that they are rounded to bf16 only as results.
  VD_DEVICE void normalize() {
    const float total = combine_lanes<1, 4>(total_[0], Plus{});
    if (total == 0) return;
    scale_sums({{quotient(1, total)}});
    total_[0] = 0.25F;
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
      const auto put = open(row, first_unit_ * 8 + lane_index() % 4 * 2, top_[r] * (1 / kLog2E), total);
      VD_UNROLL
      for (int unit = 0; unit < kOwnUnits; ++unit) {
        const float (&sum)[4] = sums_[unit * Eights / 2];
        const int half = Eights == 2 ? r : unit % 2;
        if (has(unit)) put(unit * 8, Pair{sum[2 * half], sum[2 * half + 1]} * kRest);
      }
    }
  }

 private:
  /// Where registers are fewer, one token's queries are read again for each block, and must stay where they
  /// are.
  static constexpr bool kHoldsQueries = Eights == 2 || ptx::kWarpgroupsPassRegisters;
  static constexpr int kUnitStrideBytes = kUnitStride * sizeof(bf16), kPageElements = kPageRows * 2 * Dim;
  static constexpr uint32_t kPageUnits = kPageElements / 8, kHalfPageBytes = kPageUnits / 2 * kUnitBytes;
  static constexpr int kParts = Fp8 ? 1 : 2;  // in which a row has its key and value
  /// Queries and weights make up half of fp8's shift, since they are fewer than keys and values.
  static constexpr int kBoost = Fp8 ? formats::Fp8::kShift / 2 : 0;
  static constexpr float kRest = formats::power_of_two(kBoost);

  VD_DEVICE ptx::Quad load_queries(int unit) const {
    return raised<kBoost>(ptx::load_matrices(query_row_ + unit * 8));
  }
  VD_DEVICE const bf16* row_of(const bf16* block, int row) const {
    return key_in<Fp8>(block, row, 8 * units_);
  }
  // Prompts pass their head size as a variable. Without a branch every few units, ptxas starts all the
  // loads at once and spills.
  VD_DEVICE bool has(int unit) const { return (Dim == kAnyHeads ? unit : unit & -4) < units_; }

  /// A page's weights, with the queries' eight number `lower` in the MMA's first rows.
  VD_DEVICE static ptx::Quad operand(const uint32_t (&weights)[2][2], int lower = 0) {
    return {weights[0][lower], weights[0][1 - lower], weights[1][lower], weights[1][1 - lower]};
  }

  template <int Halves>
  VD_DEVICE void start_scores(const bf16* block, Scores<Halves>& scores) const {
    VD_UNROLL
    for (int i = 0; i < 4 * Halves; ++i) scores[i / 4][i % 4] = 0;
    ptx::warpgroup_fence(scores);
    ptx::warpgroup_begin();
    VD_UNROLL
    for (int step = 0; step < kUnits / 2; ++step)
      ptx::warpgroup_multiply_add<8 * Halves, false>(scores, queries_[step],
                                                     {block, kUnitStrideBytes, kHalfPageBytes}, step);
    ptx::warpgroup_commit();
  }

  /// The last of the pages that the block has stands in for the others, whose weights are zero.
  template <int Pages>
  VD_DEVICE void start_values(const bf16* block, const Weights<Pages>& weights, int pages = Pages) {
    ptx::warpgroup_fence(sums_);
    ptx::warpgroup_begin();
    VD_UNROLL
    for (int page = 0; page < Pages; ++page)
      ptx::warpgroup_multiply_add<8 * kOwnUnits, true>(
          sums_, operand(weights[page]),
          {block, kHalfPageBytes, kUnitStrideBytes,
           lesser(page, pages - 1) * kPageUnits + first_unit_ * kPageRows + kHalfPageRows});
    ptx::warpgroup_commit();
  }

  template <int Halves>
  VD_DEVICE void await_products(Scores<Halves>& scores) {
    ptx::warpgroup_wait<0>();
    ptx::warpgroup_fence(sums_), ptx::warpgroup_fence(scores);
  }

  /// For each eight, what brings the sums so far to the scale of the latest weights.
  struct Fades {
    float of[2] = {1, 1};

    VD_DEVICE bool matter() const { return ptx::any_lane(of[0] != 1 || of[1] != 1); }
  };

  VD_DEVICE void fade_sums(const Fades& fades) {
    if (fades.matter()) scale_sums(fades);
  }

  VD_DEVICE void scale_sums(const Fades& fades) {
    VD_UNROLL
    for (int i = 0; i < kSums * 4; ++i) sums_[i / 4][i % 4] *= fades.of[i % 4 / 2 % Eights];
  }

  template <int Halves>
  VD_DEVICE static void mask(Scores<Halves>& scores, const Span (&seen)[Eights]) {
    VD_UNROLL
    for (int i = 0; i < 2 * Halves * Eights; ++i) {
      const int r = i / (2 * Halves), eight = i / 2 % Halves,
                position = lane_index() % 4 * 2 + eight * 8 + i % 2;
      if (static_cast<unsigned>(position - seen[r].begin) >= static_cast<unsigned>(seen[r].size))
        scores[eight][2 * r + i % 2] = -INFINITY;
    }
  }

  /// Moves the tops that the first two pages' scores have left far behind.
  template <int Halves>
  VD_DEVICE Fades follow_largest(const Scores<Halves>& scores) {
    Fades fades;
    VD_UNROLL
    for (int r = 0; r < Eights; ++r) {
      const auto of = [&](int eight) { return fmaxf(scores[eight][2 * r], scores[eight][2 * r + 1]); };
      const float largest = fmaxf(fmaxf(of(0), of(1)), fmaxf(of(2), of(3)));
      const float highest = combine_lanes<1, 4>(largest, Largest{}) * scale_;
      const float top = highest > top_[r] + kTopSlack ? highest : top_[r], fade = exp2f(top_[r] - top);
      fades.of[r] = top_[r] == kVeryNegative ? 1 : fade;
      top_[r] = top;
      total_[r] = multiply_add(total_[r], fade, 0);  // and no later sum is fused with it
    }
    return fades;
  }

  template <int Pages>
  VD_DEVICE void weigh(const Scores<2 * Pages>& scores, Weights<Pages>& weights, float (&totals)[2]) const {
    VD_UNROLL
    for (int i = 0; i < 4 * Pages; ++i) {
      const int page = i / 4, eight = i / 2 % 2, r = i % 2;
      const auto weight = [&](int odd) {
        return r < Eights ? exp2f(multiply_add(scores[i / 2][2 * r + odd], scale_, -top_[r])) : 0;
      };
      const float even = weight(0), odd = weight(1);
      if (r < Eights) totals[r] += even + odd;
      weights[page][eight][r] = r < Eights ? pack_pair(even, odd) : 0;
    }
  }

  /// Spares a block the search for its largest scores. Returns false, with only `weights` changed, if a top
  /// might have had to move.
  template <int Pages>
  VD_DEVICE bool weigh_by_old_tops(const Scores<2 * Pages>& scores, Weights<Pages>& weights) {
    constexpr auto kSurelyNear = static_cast<float>(uint64_t{1} << (kTopSlack - 1));
    float totals[2] = {total_[0], total_[1]};
    weigh(scores, weights, totals);
    if (ptx::any_lane(fmaxf(totals[0] - total_[0], totals[1] - total_[1]) > kSurelyNear)) return false;
    total_[0] = totals[0], total_[1] = totals[1];
    return true;
  }

  /// Takes in a warpgroup's block without the other warps.
  template <int Pages>
  VD_DEVICE void add_alone(const bf16* block, const Diagonal& diagonal, int to_last_block) {
    VD_NO_UNROLL
    for (int page = 0, on = to_last_block; page < Pages && diagonal.end + on > 0;
         page += 2, on -= kBlockPositions)
      add(block + page * kPageElements, diagonal.end + on - 1,
          {{0, greater(0, diagonal.seen[0] + on)}, {0, greater(0, diagonal.seen[1] + on)}});
  }

  int units_, first_unit_;
  float scale_;  // to powers of two
  const bf16* query_row_ = nullptr;
  ptx::Quad queries_[kUnits / 2] = {};
  float sums_[kSums][4] = {};
  float top_[2] = {kVeryNegative, kVeryNegative};
  float total_[2] = {};
};

}  // namespace vdcores::gpu
