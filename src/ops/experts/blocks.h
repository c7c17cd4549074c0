// The blocks that a step's choices make, and how a core lists its units of them in its table; see plan.h.
#pragma once

#include "ops/experts/plan.h"

namespace vdcores::experts {

struct Block {
  int expert, rows;
};

/// Of a lone row: a block for each choice.
struct LoneBlocks {
  const int32_t* experts;
  int chosen;

  VD_DEVICE int size() const { return chosen; }
  VD_DEVICE int distinct() const { return chosen; }
  VD_DEVICE Block operator[](int block) const { return {experts[block], 1}; }
};

/// Of many rows: each expert in turn has as many blocks as its rows need, so none is ever dropped.
class SortedBlocks {
 public:
  /// A whole number of units.
  VD_SHARED static constexpr int scratch_words(int experts) { return round_up(3 * experts + 2, 4); }

  /// The threads must meet before they count.
  template <class Core>
  VD_DEVICE SortedBlocks(Core& core, const Plan& plan, int32_t* scratch)
      : plan_(plan),
        rows_(scratch),
        earlier_rows_(rows_ + plan.experts),
        first_(earlier_rows_ + plan.experts) {
    core.each(2 * plan.experts, [&](int word) { scratch[word] = 0; });
  }

  /// Counts a choice. It `is_earlier` if its row comes before the core's own.
  template <class Core>
  VD_DEVICE void count(Core& core, int expert, bool is_earlier) const {
    core.add(reinterpret_cast<uint32_t*>(rows_ + expert), 1);
    if (is_earlier) core.add(reinterpret_cast<uint32_t*>(earlier_rows_ + expert), 1);
  }

  /// Ends the counting.
  template <class Core>
  VD_DEVICE void arrange(Core& core) const {
    core.sync();
    core.each(plan_.experts + 1, [&](int expert) {
      int blocks = 0, distinct = 0;
      for (int other = 0; other < expert; ++other) {
        blocks += (rows_[other] + plan_.block_rows() - 1) >> plan_.block_shift;
        distinct += rows_[other] > 0 ? 1 : 0;
      }
      first_[expert] = blocks;
      if (expert == plan_.experts) first_[expert + 1] = distinct;
    });
    core.sync();
  }

  VD_DEVICE int size() const { return first_[plan_.experts]; }
  VD_DEVICE int distinct() const { return first_[plan_.experts + 1]; }
  VD_DEVICE int first_row_of(int expert) const { return first_[expert] * plan_.block_rows(); }
  VD_DEVICE int earlier_rows_of(int expert) const { return earlier_rows_[expert]; }

  VD_DEVICE Block operator[](int block) const {
    int expert = 0;
    VD_NO_UNROLL
    for (int end = plan_.experts; end - expert > 1;) {
      const int middle = (expert + end) / 2;
      (first_[middle] <= block ? expert : end) = middle;
    }
    return {expert,
            lesser<int>(plan_.block_rows(), rows_[expert] - (block - first_[expert]) * plan_.block_rows())};
  }

 private:
  const Plan& plan_;
  int32_t *rows_, *earlier_rows_, *first_;
};

/// Writes the lists of a core's table.
template <class Blocks>
class Lister {
 public:
  /// Teams take them side by side, since a decoding step waits for the last.
  static constexpr int kJobs = 2 * kProducts + 1;

  /// With `shared_rows`, every block has those rows of x as they are, whichever of them chose its expert. The
  /// tally adds up the distinct experts, and the runs.
  VD_DEVICE Lister(const Plan& plan, const Blocks& blocks, int shared_rows, int32_t* table)
      : plan_(plan), blocks_(blocks), shared_rows_(shared_rows), table_(table) {}

  template <class Team>
  VD_DEVICE void run(Team& team, int job, const Held<int32_t>& tally, const IndexSink& new_tally) const {
    if (job == 2 * kProducts) {
      if (!tally || !team.leads()) return;
      new_tally.put(0, 0, static_cast<int32_t>(static_cast<uint32_t>(tally(0, 0)) + blocks_.distinct()));
      new_tally.put(0, 1, static_cast<int32_t>(static_cast<uint32_t>(tally(0, 1)) + 1));
    } else if (const int product = job % kProducts; job < kProducts) {
      plan_.is_summed&& product == kDown ? list_sums(team) : list_units(team, product);
    } else if (plan_.lists_tiles(product)) {
      plan_.is_summed&& product == kDown ? list_summed_tiles(team) : list_tiles(team, product);
    }
  }

 private:
  VD_DEVICE Unit* units_of(int product) const {
    return reinterpret_cast<Unit*>(table_ + plan_.units_at(product));
  }

  template <class Team>
  VD_DEVICE void write_heads(Team& team, int product, int units) const {
    const int most = plan_.units_in_task(product);
    team.each(plan_.tasks(product), [&](int task) {
      reinterpret_cast<ListHead*>(table_ + plan_.heads_at(product))[task] = {
          plan_.units_at(product) + task * most * kWordsOf<Unit>,
          greater(0, lesser(most, units - task * most))};
    });
  }

  template <class Team>
  VD_DEVICE void list_units(Team& team, int product) const {
    const Deal deal(plan_, product, blocks_.size());
    const int units = lesser<int>(deal.size(), plan_.units[product]);
    team.each(units, [&](int round) {
      const auto [index, tiles] = deal[round];
      const Block block = blocks_[index];
      const int rows = shared_rows_ > 0 ? shared_rows_ : block.rows;
      const int x_block = shared_rows_ > 0 && product == kGateUp ? 0 : index;
      // Written inside the braces below, this crashes NVRTC 13.0.
      const Run x = plan_.groups_blocks ? Run{x_block, 1, 0} : Run{x_block * plan_.block_rows(), rows, 0};
      units_of(product)[round] = {{block.expert * plan_.tiles[product] + tiles.begin, tiles.size, 0},
                                  x,
                                  index * plan_.block_rows(),
                                  rows,
                                  tiles.begin};
    });
    write_heads(team, product, units);
  }

  /// A held load has a fixed size, so the places that no tile takes name the first.
  template <class Team>
  VD_DEVICE void list_tiles(Team& team, int product) const {
    const Deal deal(plan_, product, blocks_.size());
    team.each(plan_.units[product], [&](int round) {
      Span tiles;
      if (round < deal.size()) {
        const Deal::Share share = deal[round];
        tiles = {blocks_[share.block].expert * plan_.tiles[product] + share.tiles.begin, share.tiles.size};
      }
      int32_t* numbers = table_ + plan_.tiles_at(product) + round * plan_.unit_tiles;
      VD_NO_UNROLL
      for (int tile = 0; tile < plan_.unit_tiles; ++tile)
        numbers[tile] = tiles.begin + (tile < tiles.size ? tile : 0);
    });
  }

  /// A summed unit is one tile of each of a few experts, and its block is their rows.
  template <class Team>
  VD_DEVICE void list_sums(Team& team) const {
    team.each(plan_.units[kDown], [&](int unit) {
      const int tile = unit * kSummedAtOnce / plan_.chosen,
                first_rank = unit * kSummedAtOnce - tile * plan_.chosen;
      units_of(kDown)[unit] = {{plan_.tiles_at(kDown) + unit * kSummedAtOnce, kSummedAtOnce, 0},
                               {first_rank / kSummedAtOnce, 1, 0},
                               first_rank,
                               kSummedAtOnce,
                               plan_.own.begin + tile};
    });
    write_heads(team, kDown, plan_.units[kDown]);
  }

  template <class Team>
  VD_DEVICE void list_summed_tiles(Team& team) const {
    team.each(plan_.own.size * plan_.chosen, [&](int index) {
      const int tile = index / plan_.chosen, rank = index - tile * plan_.chosen;
      table_[plan_.tiles_at(kDown) + index] =
          blocks_[rank].expert * plan_.tiles[kDown] + plan_.own.begin + tile;
    });
  }

  const Plan& plan_;
  const Blocks& blocks_;
  int shared_rows_;
  int32_t* table_;
};

}  // namespace vdcores::experts
