// From a router's logits to each row's experts and their weights.
#pragma once

#include "ops/experts/lanes.h"

namespace vdcores::experts {

constexpr int kMostExperts = 1024;
/// The most rows of logits that are ranked at once.
constexpr int kRankedRows = 8;

struct Weighting {
  bool renormalizes;  // the softmax is over the chosen logits, and else over all
  float logit_scale;
};

/// A team ranks a row. Of equal logits the first is better, and NaN counts as minus infinity, so even a row
/// of garbage gets distinct experts.
class Choices {
 public:
  static constexpr int scratch_words(int rows, int chosen) { return rows * chosen; }

  /// All threads see the result.
  template <class Core>
  VD_DEVICE Choices(Core& core, const Tile<float>& logits, int chosen, int32_t* scratch)
      : logits_(logits), chosen_(chosen), experts_(scratch) {
    core.each_team(logits.rows, [&](auto& /*team*/, int row) {
      logits.cols <= 128   ? choose<Lanes<Core>, 128>(row)
      : logits.cols <= 256 ? choose<Lanes<Core>, 256>(row)
                           : choose<Lanes<Core>, kMostExperts>(row);
    });
    core.sync();
  }

  /// The experts of each row in turn, the best first.
  VD_DEVICE const int32_t* experts() const { return experts_; }

  /// Calls `put(rank, bits)` with a row's softmax, times the expert's entry in `scales` if there are any.
  template <class Team, class Put>
  VD_DEVICE void weigh(Team& team, int row, Weighting how, const Held<bf16>& scales, Put put) const {
    const int32_t* mine = experts_ + row * chosen_;
    const float top = logits_(row, mine[0]);
    const auto term = [&](int expert) { return exponential((logits_(row, expert) - top) * how.logit_scale); };
    float total = 0;
    team.each(how.renormalizes ? chosen_ : logits_.cols,
              [&](int index) { total += term(how.renormalizes ? mine[index] : index); });
    total = team.sum(total);
    team.each(chosen_, [&](int rank) {
      const float share = quotient(term(mine[rank]), total);
      put(rank, bit_cast<int32_t>(scales ? share * scales.values()[mine[rank]] : share));
    });
  }

 private:
  /// Ordered as the logits are, and never 0.
  VD_DEVICE static uint32_t key_of(float logit) {
    const auto bits = bit_cast<int32_t>(fmaxf(logit, -INFINITY) + 0.F);
    return static_cast<uint32_t>(bits < 0 ? ~bits : bits | ~INT32_MAX);
  }

  template <class Threads, int Most>
  VD_DEVICE void choose(int row) const {
    constexpr int kEach = Most / Threads::kCount;
    const int lane = Threads::index();
    uint32_t keys[kEach];
    VD_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const int expert = i * Threads::kCount + lane;
      keys[i] = expert < logits_.cols ? key_of(logits_(row, expert)) : 0;
    }
    VD_NO_UNROLL
    for (int rank = 0; rank < chosen_; ++rank) {
      uint32_t best = keys[0];
      int place = 0;
      VD_UNROLL
      for (int i = 1; i < kEach; ++i) {
        place = keys[i] > best ? i : place;
        best = greater(best, keys[i]);
      }
      const auto expert = static_cast<uint32_t>(place * Threads::kCount + lane);
      const uint32_t claim = best == Threads::largest(best) ? ~expert : 0;
      const bool has_won = Threads::largest(claim) == ~expert;
      if (has_won) experts_[row * chosen_ + rank] = static_cast<int32_t>(expert);
      VD_UNROLL
      for (int i = 0; i < kEach; ++i) keys[i] = has_won && i == place ? 0 : keys[i];
    }
  }

  Tile<float> logits_;
  int chosen_;
  int32_t* experts_;
};

}  // namespace vdcores::experts
