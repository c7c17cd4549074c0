// The blocks that a step's choices make, and how a core lists its units of them in its table; see plan.h.
#pragma once

#include "ops/experts/lanes.h"
#include "ops/experts/plan.h"

namespace vdcores::experts {

struct Block {
  int expert, rows;
};

/// Of a lone row: a block for each choice. All but their experts is known before the router has spoken, so
/// the table is written as if each were expert 0, and the words that name tiles are then amended.
class LoneBlocks {
 public:
  /// `scratch` has a word for each of the table's. The threads must meet before they list.
  template <class Core>
  VD_DEVICE LoneBlocks(Core& core, const Plan& plan, int32_t* scratch)
      : chosen_(plan.chosen), words_(plan.words()), notes_(reinterpret_cast<Note*>(scratch)) {
    core.each(words_, [&](int word) { notes_[word] = {}; });
  }

  VD_DEVICE int size() const { return chosen_; }
  VD_DEVICE int distinct() const { return chosen_; }
  VD_DEVICE Block operator[](int /*block*/) const { return {0, 1}; }

  /// This word of the table names one of the `tiles` of a block's expert.
  VD_DEVICE void note(int word, int block, int tiles) const {
    notes_[word] = {static_cast<int16_t>(block), static_cast<int16_t>(tiles)};
  }

  template <class Core>
  VD_DEVICE void amend(Core& core, const int32_t* experts, int32_t* table) const {
    core.each(words_, [&](int word) {
      if (const Note note = notes_[word]; note.tiles > 0) table[word] += experts[note.block] * note.tiles;
    });
  }

 private:
  struct alignas(int32_t) Note {
    int16_t block, tiles;
  };

  int chosen_, words_;
  Note* notes_;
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
    core.each_team(1, [&](auto& /*team*/, int /*job*/) {
      using Threads = Lanes<Core>;
      const int each = ceil_div<int>(plan_.experts, Threads::kCount), begin = Threads::index() * each,
                end = lesser<int>(begin + each, plan_.experts);
      int blocks = 0, distinct = 0;
      for (int expert = begin; expert < end; ++expert) {
        blocks += blocks_of(expert);
        distinct += rows_[expert] > 0 ? 1 : 0;
      }
      distinct += Threads::sum_before(distinct);
      blocks = Threads::sum_before(blocks);
      for (int expert = begin; expert < end; blocks += blocks_of(expert++)) first_[expert] = blocks;
      if (Threads::index() == Threads::kCount - 1)
        first_[plan_.experts] = blocks, first_[plan_.experts + 1] = distinct;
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

  VD_DEVICE void note(int /*word*/, int /*block*/, int /*tiles*/) const {}

 private:
  VD_DEVICE int blocks_of(int expert) const {
    return (rows_[expert] + plan_.block_rows() - 1) >> plan_.block_shift;
  }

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
      plan_.sums(product) ? list_sums(team) : list_units(team, product);
    } else if (plan_.lists_tiles(product)) {
      plan_.sums(product) ? list_summed_tiles(team) : list_tiles(team, product);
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
      blocks_.note(plan_.units_at(product) + round * kWordsOf<Unit>, index, plan_.tiles[product]);
    });
    write_heads(team, product, units);
  }

  /// A held load has a fixed size, so spare places name some tile too. Each core names another, since L2
  /// serves the reads of one line in turn.
  template <class Team>
  VD_DEVICE void list_tiles(Team& team, int product) const {
    const Deal deal(plan_, product, blocks_.size());
    team.each(plan_.units[product], [&](int round) {
      const Deal::Share share =
          round < deal.size() ? deal[round] : Deal::Share{0, {plan_.core % plan_.tiles[product], 0}};
      const int first = blocks_[share.block].expert * plan_.tiles[product] + share.tiles.begin,
                numbers = plan_.tiles_at(product) + round * plan_.unit_tiles;
      VD_NO_UNROLL
      for (int tile = 0; tile < plan_.unit_tiles; ++tile) {
        table_[numbers + tile] = first + (tile < share.tiles.size ? tile : 0);
        blocks_.note(numbers + tile, share.block, plan_.tiles[product]);
      }
    });
  }

  /// A summed unit is the same few tiles of each chosen expert, and its x has a row for each of those.
  template <class Team>
  VD_DEVICE void list_sums(Team& team) const {
    team.each(plan_.units[kDown], [&](int unit) {
      const int first = unit * kUnitTiles, count = lesser(kUnitTiles, plan_.own.size * plan_.chosen - first);
      units_of(kDown)[unit] = {{plan_.tiles_at(kDown) + first, count, 0},
                               {0, 1, 0},
                               0,
                               plan_.chosen,
                               plan_.own.begin + first / plan_.chosen};
    });
    write_heads(team, kDown, plan_.units[kDown]);
  }

  template <class Team>
  VD_DEVICE void list_summed_tiles(Team& team) const {
    team.each(plan_.units[kDown] * kUnitTiles, [&](int index) {
      const int tile = index / plan_.chosen, rank = index - tile * plan_.chosen;
      table_[plan_.tiles_at(kDown) + index] =
          blocks_[rank].expert * plan_.tiles[kDown] + plan_.own.begin + lesser(tile, plan_.own.size - 1);
      blocks_.note(plan_.tiles_at(kDown) + index, rank, plan_.tiles[kDown]);
    });
  }

  const Plan& plan_;
  const Blocks& blocks_;
  int shared_rows_;
  int32_t* table_;
};

}  // namespace vdcores::experts
