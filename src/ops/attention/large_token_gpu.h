// One token's attention with heads of 256 or 512, in rounds of as many pages as the ring holds. The warps
// share out a round's positions to weigh them, and then its columns to add the values. So they exchange
// weights, which are far fewer than partial sums would be, and results leave from registers.
#pragma once

#include "ops/attention/large_softmax_gpu.h"
#include "ops/attention/result.h"

namespace vdcores::gpu {

/// A chunk has `Sheets` of them.
template <int Dim, bool Fp8, int Sheets>
class LargeToken {
  using Page = Sheet<Dim, Fp8>;
  static constexpr int kTurns = 2;  // in each, a warp weighs one sheet for eight heads
  static constexpr int kOwnUnits = Page::kUnits / kComputeWarps, kHalf = kComputeWarps / 2;

 public:
  struct alignas(16) Exchange {
    float largest[kLargeRows][kComputeWarps];
    /// By sheet. More than eight heads have half as many in a round, and their later heads the upper half.
    uint32_t weights[kTurns * kComputeWarps][Page::kEights][ptx::kWarpSize];
  };

  VD_DEVICE LargeToken(const AttentionArgs& args, const Piece& piece, Exchange& exchange)
      : args_(args), piece_(piece), exchange_(exchange), has_many_heads_(args.group > kLargeRows) {}

  VD_DEVICE void add(const bf16* queries, Fresh fresh, Core::Stream<bf16>& pages) {
    const int most = kTurns * weighing_warps() / Sheets, slots = pages.slots();
    pages.release_without_fences();
    VD_NO_UNROLL
    for (int first = 0; !pages.empty();) {
      // Half of the ring stays free for the next round's pages, if there is one.
      const int sheets = Sheets * lesser(most, pages.left() <= slots ? pages.left() : (slots + 1) / 2);
      weigh({first, sheets}, queries, fresh, pages);
      add_values({first, sheets}, pages);
      first += sheets;
    }
  }

  VD_DEVICE void put(const Sink& out, Sinks sinks, const Gates& gates) {
    const int lane = lane_index(), col = (Core::warp() * kOwnUnits * 4 + lane % 4) * 2;
    // Unrolled, the two turns would share more predicates than a thread has, and those spill.
    VD_NO_UNROLL
    for (int head = lane / 4; head < args_.group; head += kLargeRows, move_later_head_up()) {
      float top = tops_[0] * (1 / kLog2E), total = totals_[0];
      const float kept = sinks.absorb(head, top, total), factor = quotient(kept, total);
      Pair results[kOwnUnits];
      VD_UNROLL
      for (int unit = 0; unit < kOwnUnits; ++unit)
        results[unit] = Pair{sums_[unit][0], sums_[unit][1]} * factor;
      VD_UNROLL
      for (int unit = 0; unit < kOwnUnits; ++unit)
        if (args_.gated) results[unit] = Gates::applied(gates.at(0, head, col + 8 * unit), results[unit]);
      out.write([&](const Writer& any) {
        const AttentionResult result{args_, piece_, any};
        any.from(result.col_of(head) + col).moved_to(piece_.out_row, 0).specialized([&](const Writer& to) {
          VD_UNROLL
          for (int unit = 0; unit < kOwnUnits; ++unit) to.put_pair(0, 8 * unit, results[unit]);
        });
        if (col == 0) result.put_weight(0, head, top, total);
      });
    }
  }

 private:
  VD_DEVICE void move_later_head_up() {
    tops_[0] = tops_[1], totals_[0] = totals_[2];
    VD_UNROLL
    for (float (&sum)[4] : sums_) sum[0] = sum[2], sum[1] = sum[3];
  }

  /// For each eight of the heads.
  VD_DEVICE int weighing_warps() const { return has_many_heads_ ? kHalf : kComputeWarps; }

  /// Leaves the round's weights in the exchange, and brings the sums so far to their scale.
  VD_DEVICE void weigh(Span round, const bf16* queries, Fresh fresh, const Core::Stream<bf16>& pages) {
    const int warp = Core::uniform_warp(), lane = lane_index(), warps = weighing_warps();
    const bool takes_later_heads = warp >= warps;
    const int first = takes_later_heads ? warp - kHalf : warp, end = piece_.end;
    const int head = lesser((takes_later_heads ? kLargeRows : 0) + lane % 8, args_.group - 1);
    const bf16* mine = queries + head * args_.head_pitch() + lane / 8 % 2 * 16 + lane / 16 * 8;
    float scores[kTurns][2 * Page::kEights] = {}, largest = -INFINITY;
    // The last turn comes first, so that a loop that is not unrolled leaves each in its place.
    VD_NO_UNROLL
    for (int index = first + (first + warps < round.size ? warps : 0); index >= 0 && index < round.size;
         index -= warps) {
      const int begin = Page::first_position(piece_, round.begin + index);
      const Page sheet{pages.ahead(index / Sheets) + index % Sheets * Page::kElements, end - 1 - begin};
      VD_UNROLL
      for (int i = 0; i < 2 * Page::kEights; ++i) scores[1][i] = scores[0][i];
      if (sheet.last < 0) continue;
      if (fresh.count > 0 && sheet.last < Page::kPositions) sheet.patch(fresh.first);
      sheet.template score<ptx::kWarpgroupsPassRegisters ? Page::kSteps : 4>(
          scores[0], seen_by(args_, end, piece_.position, begin),
          [&](int step) { return ptx::load_matrices(mine + 32 * step); });
      VD_UNROLL
      for (const float score : scores[0]) largest = fmaxf(largest, score);
    }
    const float scale = args_.score_scale * kLog2E;
    exchange_.largest[lane / 4][warp] = combine_lanes<1, 4>(largest, Largest{}) * scale;
    Core::sync();
    follow_largest();
    const float top = takes_later_heads ? tops_[1] : tops_[0];
    VD_UNROLL
    for (int i = 0; i < kTurns * Page::kEights; ++i) {
      const int turn = i / Page::kEights, eight = i % Page::kEights;
      exchange_.weights[(takes_later_heads ? kComputeWarps : 0) + first + turn * warps][eight][lane] =
          pack_pair(exp2f(scores[turn][2 * eight] * scale - top),
                    exp2f(scores[turn][2 * eight + 1] * scale - top));
    }
    Core::sync();
  }

  VD_DEVICE void follow_largest() {
    const float* row = exchange_.largest[lane_index() / 4];
    const Octet all = load_octet(row, row + kHalf);
    const auto of = [](Pair a, Pair b) { return fmaxf(fmaxf(a.first, a.second), fmaxf(b.first, b.second)); };
    const float earlier = of(all.pairs[0], all.pairs[1]), later = of(all.pairs[2], all.pairs[3]);
    VD_UNROLL
    for (int r = 0; r < 2; ++r) {
      const float top = fmaxf(tops_[r], r == 1 ? later : has_many_heads_ ? earlier : fmaxf(earlier, later));
      const float fade = exp2f(tops_[r] - top);
      tops_[r] = top;
      totals_[2 * r] *= fade;
      VD_UNROLL
      for (float (&sum)[4] : sums_) sum[2 * r] *= fade, sum[2 * r + 1] *= fade;
    }
  }

  VD_DEVICE void add_values(Span round, Core::Stream<bf16>& pages) {
    constexpr uint32_t kOnes = both_halves(0);
    const int lane = lane_index(), first_unit = Core::warp() * kOwnUnits + lane / Page::kPositions;
    const int last = piece_.end - 1, to_later_heads = has_many_heads_ ? kComputeWarps : 0;
    VD_NO_UNROLL
    for (int index = 0; index < round.size; ++index) {
      const Page sheet{pages.landed() + index % Sheets * Page::kElements,
                       last - Page::first_position(piece_, round.begin + index)};
      const auto &early = exchange_.weights[index], &late = exchange_.weights[index + to_later_heads];
      ptx::Quad weights{early[0][lane], late[0][lane], 0, 0};
      if constexpr (!Page::kHalved) weights.z = early[1][lane], weights.w = late[1][lane];
      if (sheet.last >= 0) {
        VD_UNROLL
        for (int unit = 0; unit < kOwnUnits; unit += 4 / Page::kEights) {
          const ptx::Quad v = sheet.values(lane % Page::kPositions, first_unit + unit);
          ptx::multiply_add(sums_[unit], weights, v.x, v.y);
          ptx::multiply_add(sums_[unit + 2 / Page::kEights], weights, v.z, v.w);
          if constexpr (Page::kHalved) {  // the upper half of k is another unit
            ptx::multiply_add(sums_[unit + 1], {0, 0, weights.x, weights.y}, v.x, v.y);
            ptx::multiply_add(sums_[unit + 3], {0, 0, weights.x, weights.y}, v.z, v.w);
          }
        }
        ptx::multiply_add(totals_, weights, kOnes, kOnes);
      }
      if (index % Sheets == Sheets - 1) pages.pop();
    }
  }

  const AttentionArgs& args_;
  const Piece& piece_;
  Exchange& exchange_;
  bool has_many_heads_;
  // A lane has the heads lane / 4 and eight more.
  float sums_[kOwnUnits][4] = {}, totals_[4] = {};
  float tops_[2] = {kVeryNegative, kVeryNegative};
};

}  // namespace vdcores::gpu
