// The two products of attention for heads of 256 and 512. Sixteen query rows would need more sums than a
// thread has registers, so a warp takes eight, and up to 256 columns of their results.
#pragma once

#include "ops/attention/softmax_gpu.h"

namespace vdcores::gpu {

constexpr int kLargeRows = 8, kLargeCols = 256;

template <bool Fp8>
VD_DEVICE ptx::Quad in_bf16(ptx::Quad loaded, fp8_cache::Part part) {
  return raised<Fp8 ? formats::Fp8::kShift : 0>(patterns_of<Fp8>(loaded, part));
}

/// A page in shared memory, or half of one. Its rows after `last` may hold NaN, so that row stands
/// in for them.
template <int Dim, bool Fp8>
struct Sheet {
  static constexpr int kUnits = Dim / 8;
  static constexpr bool kHalved = halves_pages(Dim, Fp8);
  static constexpr int kEights = kHalved ? 1 : 2, kPositions = 8 * kEights;
  static constexpr int kElements = kPositions * (Fp8 ? 1 : 2) * Dim;
  /// The queries' part in a step is four units, in the order 0, 2, 1, 3.
  static constexpr int kSteps = kUnits / 4;

  const bf16* data;
  int last;

  /// Of halved pages, a piece has all first halves and then all second halves.
  VD_DEVICE static int first_position(const Piece& piece, int sheet) {
    const bool is_second = kHalved && sheet >= piece.pages.count;
    return piece.begin + (is_second ? (sheet - piece.pages.count) * kPageRows + 8 : sheet * kPageRows);
  }

  /// Of eight query rows, whose operand `queries(step)` gives. This lane's sees the positions of `seen`.
  /// The assembler starts the loads of `AtOnce` steps together, which takes registers.
  template <int AtOnce = kSteps, class Queries>
  VD_DEVICE void score(float (&scores)[2 * kEights], Span seen, Queries queries) const {
    const int lane = lane_index();
    // The MMA's upper eight rows have the first two units of a step, and its lower eight the other two. So
    // half of each result is of use.
    float upper[kEights][4] = {}, lower[kEights][4] = {};
    const auto take = [&](int step) {
      const ptx::Quad q = queries(step);
      VD_UNROLL
      for (int eight = 0; eight < kEights; ++eight) {
        const ptx::Quad k =
            in_bf16<Fp8>(ptx::load_matrices(row(8 * eight + lane % 8) + (lane / 8 + 4 * step) * kUnitStride),
                         fp8_cache::kKey);
        ptx::multiply_add(upper[eight], q, k.x, k.y);
        ptx::multiply_add(lower[eight], q, k.z, k.w);
      }
    };
    VD_NO_UNROLL
    for (int first = 0; first < kSteps; first += AtOnce) {
      VD_UNROLL
      for (int step = 0; step < AtOnce; ++step) take(AtOnce < kSteps ? first + step : step);
    }
    VD_UNROLL
    for (int i = 0; i < 2 * kEights; ++i) {
      const auto from_begin = static_cast<unsigned>(i / 2 * 8 + lane % 4 * 2 + i % 2 - seen.begin);
      scores[i] = from_begin < static_cast<unsigned>(seen.size)
                      ? upper[i / 2][i % 2] + lower[i / 2][2 + i % 2]
                      : -INFINITY;
    }
  }

  /// Four matrices, to each of which eight lanes give a position and a unit.
  VD_DEVICE ptx::Quad values(int position, int unit) const {
    return in_bf16<Fp8>(ptx::load_matrices_transposed(row(position) + kToValue<Fp8> + unit * kUnitStride),
                        fp8_cache::kValue);
  }

  /// Replaces the last position by a key and value, in the form that the cache has.
  VD_DEVICE void patch(const bf16* key_and_value) const {
    auto* to = reinterpret_cast<ptx::Quad*>(const_cast<bf16*>(row(last)) + lane_index() * kUnitStride);
    const auto* from = reinterpret_cast<const ptx::Quad*>(key_and_value) + lane_index();
    VD_UNROLL
    for (int unit = 0; unit < (Fp8 ? kUnits : 2 * kUnits); unit += ptx::kWarpSize)
      to[(unit % kUnits * kUnitStride + unit / kUnits * kToValue<Fp8>) / 8] = from[unit];
    ptx::fence_async_shared();  // the slot is released without one
    ptx::sync_warp();
  }

 private:
  VD_DEVICE const bf16* row(int position) const {
    const int seen = lesser(position, last);
    return Fp8 || kHalved ? data + seen * 8 : key_in<Fp8>(data, seen, Dim);
  }
};

/// One warp's running softmax in a prompt. A lane has a part of row lane / 4.
template <int Dim, bool Fp8>
class LargeSoftmax {
  using Page = Sheet<Dim, Fp8>;
  static constexpr int kOwnUnits = kLargeCols / 8;

 public:
  VD_DEVICE LargeSoftmax(float score_scale, int first_col)
      : scale_(score_scale * kLog2E), first_unit_(first_col / 8) {}

  /// See `Sheet::score`.
  template <class Queries>
  VD_DEVICE void add(const Page& sheet, Span seen, Queries queries) {
    const int lane = lane_index();
    float scores[2 * Page::kEights];
    sheet.score(scores, seen, queries);
    follow_largest(scores);
    VD_UNROLL
    for (int eight = 0; eight < Page::kEights; ++eight) {
      const float even = exp2f(scores[2 * eight] * scale_ - top_),
                  odd = exp2f(scores[2 * eight + 1] * scale_ - top_);
      total_ += even + odd;
      // On the diagonal, the weights multiply two units of values at once.
      const uint32_t pair = pack_pair(even, odd);
      const ptx::Quad weights{pair, 0, 0, pair};
      VD_UNROLL
      for (int unit = 0; unit < kOwnUnits; unit += 4) {
        const ptx::Quad v = sheet.values(8 * eight + lane % 8, first_unit_ + lane / 8 + unit);
        ptx::multiply_add(sums_[unit / 2], weights, v.x, v.y);
        ptx::multiply_add(sums_[unit / 2 + 1], weights, v.z, v.w);
      }
    }
  }

  /// Near the largest score.
  VD_DEVICE float top() const { return top_ * (1 / kLog2E); }
  /// Of exp(score - top). All lanes must call it.
  VD_DEVICE float total() const { return combine_lanes<1, 4>(total_, Plus{}); }

  /// Calls `f(offset, pair)` for every eighth column from lane % 4 * 2 on. `f` may change the pair.
  template <class F>
  VD_DEVICE void each_sum(F f) {
    VD_UNROLL
    for (int unit = 0; unit < kOwnUnits; ++unit) {
      float* sum = sums_[unit / 2] + unit % 2 * 2;
      Pair pair{sum[0], sum[1]};
      f(unit * 8, pair);
      sum[0] = pair.first, sum[1] = pair.second;
    }
  }

 private:
  /// Brings the sums so far to the scale of these scores, if they are much larger.
  template <int Count>
  VD_DEVICE void follow_largest(const float (&scores)[Count]) {
    float largest = scores[0];
    VD_UNROLL
    for (int i = 1; i < Count; ++i) largest = fmaxf(largest, scores[i]);
    const float highest = combine_lanes<1, 4>(largest, Largest{}) * scale_;
    const bool moves = highest > top_ + kTopSlack;
    if (!ptx::any_lane(moves)) return;
    const float fade = moves ? exp2f(top_ - highest) : 1;
    top_ = moves ? highest : top_;
    total_ *= fade;
    each_sum([&](int /*offset*/, Pair& sum) { sum = sum * fade; });
  }

  float scale_;  // to powers of two
  int first_unit_;
  float sums_[kOwnUnits / 2][4] = {};
  float top_ = kVeryNegative, total_ = 0;
};

}  // namespace vdcores::gpu
