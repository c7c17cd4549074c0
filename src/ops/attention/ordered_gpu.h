// A token's attention with the bits that it gets in a prompt, where one warp adds all blocks in turn. Only
// the sums must keep that order. So the warps find the scores of a block each, and then share out the columns
// of the values.
#pragma once

#include "ops/attention/attend_gpu.h"

namespace vdcores::gpu {

/// Stands in for `Attend`, for heads of 64 or 128 without sinks, gates or drafts.
template <int Dim, class Crew>
class AttendInOrder {
  static constexpr int kWarps = Crew::kWarps;
  static constexpr int kOwnUnits = greater(2, Dim / 8 / kWarps);
  using OwnSoftmax = WarpSoftmax<Dim, 1, false, kOwnUnits>;

 public:
  static constexpr int kChunkPositions = Attend<Dim, false>::kChunkPositions;

  VD_SHARED static int spare_elements(const AttentionArgs& args) {
    return kWarps * args.group * kBlockPositions * int{sizeof(float) / sizeof(bf16)};
  }

  /// Copies the piece, since the step table is seldom in L1.
  VD_DEVICE AttendInOrder(const AttentionArgs& args, const Piece& piece, const Sink& out)
      : args_(args),
        out_(out),
        begin_(piece.begin),
        end_(piece.end),
        position_(piece.position),
        out_row_(piece.out_row),
        out_col_(piece.out_col) {}

  template <class FindSinks, class NextGates>
  VD_DEVICE void token(const bf16* queries, Fresh fresh, Core::Stream<bf16>& pages, bf16* spare,
                       FindSinks /*find_sinks*/, NextGates /*next_gates*/) const {
    const int warp = Core::uniform_warp() % kWarps, first_col = warp * kOwnUnits * 8;
    OwnSoftmax softmax(args_, first_col);
    softmax.take_queries(queries, args_.group, args_.head_pitch());
    const SharedScores shared(spare, args_.group, lane_);
    const int round = lesser(kWarps / kBlocks, pages.slots()) * kChunkPositions;
    auto dealt = pages.deal_run();
    VD_NO_UNROLL
    for (int first = begin_; first < end_; first += round) {
      if (first > begin_) Crew::sync();
      const int positions = lesser(end_ - first, round);
      if (warp * kBlockPositions < positions) {
        auto mine = dealt;
        mine.skip(warp / kBlocks);
        shared.put(warp,
                   scores_of(softmax, block_of(mine.front(), warp), first + warp * kBlockPositions, fresh));
      }
      Crew::sync();
      VD_NO_UNROLL
      for (int number = 0, left = positions; left > 0; ++number, left -= kBlockPositions) {
        if (first_col < Dim)
          softmax.add_scored(lane_, shared.get(number).of, block_of(dealt.landed(), number), left - 1);
        if ((number + 1) % kBlocks == 0 || left <= kBlockPositions)
          dealt.release(kComputeWarps / kWarps), dealt.skip(1);
      }
    }
    if (first_col < Dim) put_results(softmax);
  }

 private:
  static constexpr int kBlocks = kChunkPositions / kBlockPositions;  // in a chunk

  struct Scores {
    typename OwnSoftmax::BlockScores of = {};
  };

  /// A lane's part of the scores of a round's blocks. Rows past the last head repeat it.
  class SharedScores {
   public:
    VD_DEVICE SharedScores(bf16* spare, int heads, int lane)
        : lanes_(4 * heads),
          has_head_(lane < lanes_),
          mine_(reinterpret_cast<Pair*>(spare) + lesser(lane, lanes_ - 4 + lane % 4)) {}

    VD_DEVICE void put(int block, const Scores& scores) const {
      VD_UNROLL
      for (int i = 0; has_head_ && i < 4; ++i) at(block, i) = {scores.of[i][0], scores.of[i][1]};
    }

    VD_DEVICE Scores get(int block) const {
      Scores scores;
      VD_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Pair pair = at(block, i);
        scores.of[i][0] = pair.first, scores.of[i][1] = pair.second;
      }
      return scores;
    }

   private:
    VD_DEVICE Pair& at(int block, int i) const { return mine_[(4 * block + i) * lanes_]; }

    int lanes_;
    bool has_head_;
    Pair* mine_;
  };

  VD_DEVICE static const bf16* block_of(const bf16* chunk, unsigned number) {
    return chunk + number % kBlocks * kBlockPositions * 2 * Dim;
  }

  /// Of the block that begins at position `begin`. The token's own key and value are put into it first.
  VD_DEVICE Scores scores_of(const OwnSoftmax& softmax, const bf16* block, int begin, Fresh fresh) const {
    if (const int row = position_ - begin; fresh.count > 0 && row < kBlockPositions)
      softmax.patch(block, {row, 1}, fresh.first, args_.fresh_pitch());
    Scores scores;
    softmax.score(lane_, scores.of, block, end_ - 1 - begin, {seen_by(args_, end_, position_, begin)});
    return scores;
  }

  VD_DEVICE void put_results(const OwnSoftmax& softmax) const {
    out_.write([&](const Writer& writer) {
      softmax.each_result(args_.group, [&](int head, int col, float /*top*/, float total) {
        return [to = writer.from(out_col_ + head * Dim + col).moved_to(out_row_, 0),
                inverse = quotient(1, total)](int offset, Pair values) {
          to.put_pair(0, offset, values * inverse);
        };
      });
    });
  }

  const AttentionArgs& args_;
  const Sink& out_;
  int begin_, end_, position_, out_row_, out_col_;
  int lane_ = lane_index();
};

}  // namespace vdcores::gpu
