// From a router's logits to each row's experts and their weights.
#pragma once

#include "isa/ports.h"

namespace vdcores::experts {

/// The most rows of logits that are ranked at once.
constexpr int kRankedRows = 8;

struct Weighting {
  bool renormalizes;  // the softmax is over the chosen logits, and else over all
  float logit_scale;
};

/// Ranks by counting the better logits, which takes no round for each choice. Of equal ones the first is
/// better, and NaN counts as minus infinity, so even a row of garbage gets distinct experts.
class Choices {
 public:
  static constexpr int scratch_bytes(int rows, int experts, int chosen) {
    return rows * (round_up(experts, 4) + chosen) * int{sizeof(int32_t)};
  }

  /// All threads see the result.
  template <class Core>
  VD_DEVICE Choices(Core& core, const Tile<float>& logits, int chosen, int32_t* scratch)
      : logits_(logits), chosen_(chosen), experts_(scratch + logits.rows * round_up(logits.cols, 4)) {
    const int width = round_up(logits.cols, 4);
    core.each(logits.rows, width, [&](int row, int expert) {
      scratch[row * width + expert] = expert < logits.cols ? key_of(logits(row, expert)) : -INT32_MAX;
    });
    core.sync();
    core.each(logits.rows, logits.cols, [&](int row, int expert) {
      const int rank = rank_of(scratch + row * width, width, expert);
      if (rank < chosen) experts_[row * chosen + rank] = expert;
    });
    core.sync();
  }

  /// The experts of each row in turn, the best first.
  VD_DEVICE const int32_t* experts() const { return experts_; }

  /// A row's softmax, times the expert's entry in `scales` if there are any.
  VD_DEVICE float weight(int row, int rank, Weighting how, const Held<bf16>& scales) const {
    const int32_t* mine = experts_ + row * chosen_;
    const float top = logits_(row, mine[0]);
    const auto term = [&](int expert) { return exponential((logits_(row, expert) - top) * how.logit_scale); };
    float total = 0;
    VD_NO_UNROLL
    for (int other = 0; other < (how.renormalizes ? chosen_ : logits_.cols); ++other)
      total += term(how.renormalizes ? mine[other] : other);
    const float share = quotient(term(mine[rank]), total);
    return scales ? share * scales.values()[mine[rank]] : share;
  }

 private:
  struct alignas(16) FourKeys {
    int32_t keys[4];
  };

  /// Integers that are ordered as the logits are.
  VD_DEVICE static int32_t key_of(float logit) {
    const auto bits = bit_cast<int32_t>(fmaxf(logit, -INFINITY) + 0.F);
    return bits < 0 ? bits ^ INT32_MAX : bits;
  }

  VD_DEVICE static int rank_of(const int32_t* keys, int width, int expert) {
    const int32_t mine = keys[expert];
    const int own_four = expert & ~3;
    int rank = 0;
    for (int first = 0; first < width; first += 4) {
      const int32_t bar = first < own_four ? mine - 1 : mine;
      const FourKeys four = *reinterpret_cast<const FourKeys*>(keys + first);
      for (const int32_t key : four.keys) rank += key > bar ? 1 : 0;
    }
    VD_UNROLL
    for (int other = 0; other < 3; ++other)
      rank += own_four + other < expert && keys[own_four + other] == mine ? 1 : 0;
    return rank;
  }

  Tile<float> logits_;
  int chosen_;
  int32_t* experts_;
};

}  // namespace vdcores::experts
