// The handlers that turn a router's logits into each core's table. Every core does that for itself, which
// saves the hop that would tell it.
#pragma once

#include "ops/experts/blocks.h"
#include "ops/experts/choice.h"

namespace vdcores::experts {

/// The rows that are not padding. The step table has their count, or 0 for all.
VD_DEVICE int live_rows(const Records<int32_t>& stated, int rows) {
  return stated.size > 0 && stated[0] > 0 ? lesser(stated[0], rows) : rows;
}

/// For one row. A decoding step waits for this task, so it does all it can before the logits come.
struct RouteLoneRow {
  static constexpr auto kName = "route";
  static constexpr int kVariant = 1;
  using Args = Plan;

  template <class Core>
  VD_HANDLER void run(Core& core, const Plan& plan, Stream<float, Core> logits, Held<bf16> scales,
                      Held<int32_t> tally, LocalTableSink table, IndexSink new_tally) {
    int32_t *scratch = core.template scratch<int32_t>(), *words = table.words();
    const LoneBlocks blocks(core, plan, scratch + Choices::scratch_words(1, plan.chosen));
    core.each(plan.own_choices(), [&](int rank) { words[Plan::kPlaces + rank] = rank; });
    core.sync();
    const Lister lister(plan, blocks, 1, words);
    // The first team is spared, since it will rank.
    core.each_team(1 + lister.kJobs, [&](auto& team, int job) {
      if (job > 0) lister.run(team, job - 1, tally, new_tally);
    });
    int32_t* weights = plan.own_choices() > 0 ? words + plan.weights_at() : nullptr;
    const Weighting how{plan.renormalizes, plan.logit_scale};

    const Choices choices(core, logits.next(), plan.chosen, scratch);
    blocks.amend(core, choices.experts(), words);
    core.each_team(kRankedRows, [&](auto& team, int job) {
      if (job == kRankedRows - 1 && weights != nullptr)  // the last team has the least to amend
        choices.weigh(team, 0, how, scales, [&](int rank, int32_t bits) { weights[rank] = bits; });
    });
  }
};

/// For up to eight rows. All of them then meet each chosen expert: that costs a product nothing, and they
/// need not be sorted.
///
/// Much of its time is the wait for its instructions. So a core that is idle beside the router first routes
/// rows of zeros, which brings them into its cache, and into the one that it shares with its neighbours.
struct RouteFewRows {
  static constexpr auto kName = "route";
  static constexpr int kVariant = kNarrowRows;
  using Args = Plan;

  static constexpr int scratch_words(int experts, int rows, int chosen) {
    return experts + SortedBlocks::scratch_words(experts) + Choices::scratch_words(rows, chosen);
  }

  template <class Core>
  VD_HANDLER void run(Core& core, const Plan& plan, LaterHeld<float, Core> later_logits, Held<bf16> scales,
                      Records<int32_t> live, Held<int32_t> tally, LocalTableSink table, IndexSink new_tally) {
    const int rows = live_rows(live, kNarrowRows);
    int32_t *zeros = core.template scratch<int32_t>(), *scratch = zeros + plan.experts,
            *words = table.words();
    core.each(plan.rehearses ? plan.experts : 0, [&](int expert) { zeros[expert] = 0; });
    core.each(2 * plan.own_choices(), [&](int index) { words[Plan::kPlaces + index] = 0; });  // of padding

    VD_NO_UNROLL
    for (int left = plan.rehearses ? 2 : 1; left > 0; --left) {
      core.sync();
      const bool is_real = left == 1;
      const SortedBlocks blocks(core, plan, scratch);
      const Tile<float> blank{reinterpret_cast<const std::byte*>(zeros), greater(1, plan.own.end()),
                              plan.experts};
      Tile<float> logits = is_real ? later_logits.open() : blank;
      logits.rows = lesser(logits.rows, rows);
      const Choices choices(core, logits, plan.chosen, scratch + SortedBlocks::scratch_words(plan.experts));
      core.each(logits.rows * plan.chosen,
                [&](int index) { blocks.count(core, choices.experts()[index], false); });
      blocks.arrange(core);

      const Lister lister(plan, blocks, logits.rows, words);
      const int own_rows = greater(0, lesser(plan.own.size, logits.rows - plan.own.begin));
      core.each_team(lister.kJobs + own_rows, [&](auto& team, int job) {
        if (job < lister.kJobs) return lister.run(team, job, is_real ? tally : Held<int32_t>{}, new_tally);
        const int row = plan.own.begin + job - lister.kJobs, first = (job - lister.kJobs) * plan.chosen;
        choices.weigh(team, row, {plan.renormalizes, plan.logit_scale}, scales, [&](int rank, int32_t bits) {
          words[Plan::kPlaces + first + rank] =
              blocks.first_row_of(choices.experts()[row * plan.chosen + rank]) + row;
          words[plan.weights_at() + first + rank] = bits;
        });
      });
    }
  }
};

/// Between cores, a row's choices fill whole units. The places that are left over hold no expert.
VD_SHARED constexpr int choice_words(int chosen) { return round_up(chosen, 4); }

/// The first of two steps for many rows. Both outputs are one row, and the weights are bits.
struct ChooseExperts {
  static constexpr auto kName = "choose_experts";
  struct Args {
    int chosen;
    Weighting weighting;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Stream<float, Core> logits, Held<bf16> scales,
                      IndexSink experts, IndexSink weights) {
    const int width = choice_words(args.chosen);
    while (logits.has_next()) {
      const Tile<float> tile = logits.next();
      const Choices choices(core, tile, args.chosen, core.template scratch<int32_t>());
      core.each_team(tile.rows, [&](auto& team, int row) {
        const int first = (tile.first_row + row) * width;
        choices.weigh(team, row, args.weighting, scales, [&](int rank, int32_t bits) {
          experts.put(0, first + rank, choices.experts()[row * args.chosen + rank]);
          weights.put(0, first + rank, bits);
        });
        team.each(width - args.chosen, [&](int spare) {
          experts.put(0, first + args.chosen + spare, -1);
          weights.put(0, first + args.chosen + spare, 0);
        });
      });
      core.sync();
    }
  }
};

/// The second: a counting sort of all choices by expert, of which a core keeps the places of its own.
/// `sources` has a row for each core, and there for each place in its sheaves the row of x that belongs in
/// it, or -1.
struct SortChoices {
  static constexpr auto kName = "sort_choices";
  using Args = Plan;

  template <class Core>
  VD_HANDLER void run(Core& core, const Plan& plan, Stream<int32_t, Core> experts, Held<int32_t> own_experts,
                      Held<int32_t> own_weights, Records<int32_t> live, Held<int32_t> tally,
                      LocalTableSink table, IndexSink new_tally, IndexSink sources) {
    const int width = choice_words(plan.chosen), rows = live_rows(live, experts.cols() / width);
    const int own_rows = greater(0, lesser(plan.own.size, rows - plan.own.begin));
    const SortedBlocks blocks(core, plan, core.template scratch<int32_t>());
    int32_t* words = table.words();
    core.each(plan.own.size, plan.chosen, [&](int row, int rank) {
      words[Plan::kPlaces + row * plan.chosen + rank] = 0;
      words[plan.weights_at() + row * plan.chosen + rank] =
          row < own_rows ? own_weights.values()[row * width + rank] : 0;
    });
    core.sync();

    while (experts.has_next()) {
      const Tile<int32_t> tile = experts.next();
      core.each(lesser(tile.cols, rows * width - tile.first_col), [&](int col) {
        if (const int32_t expert = tile(0, col); expert >= 0 && expert < plan.experts)
          blocks.count(core, expert, tile.first_col + col < plan.own.begin * width);
      });
    }
    blocks.arrange(core);

    core.each(plan.experts, [&](int expert) {
      int place = blocks.first_row_of(expert) + blocks.earlier_rows_of(expert);
      for (int row = 0; row < own_rows; ++row)
        for (int rank = 0; rank < plan.chosen; ++rank)
          if (own_experts.values()[row * width + rank] == expert)
            words[Plan::kPlaces + row * plan.chosen + rank] = place++;
    });
    core.each(sources.cols(), [&](int col) {
      const int place = (col / kSheafRows * plan.cores + plan.core) * kSheafRows + col % kSheafRows,
                block = place >> plan.block_shift;
      if (block >= blocks.size() || place - block * plan.block_rows() >= blocks[block].rows)
        sources.put(plan.core, col, -1);
    });
    core.sync();
    // Cores that mix the same rows know the same places.
    core.each(plan.fills_sources ? own_rows * plan.chosen : 0, [&](int index) {
      const int place = words[Plan::kPlaces + index], sheaf = place / kSheafRows;
      sources.put(sheaf % plan.cores, sheaf / plan.cores * kSheafRows + place % kSheafRows,
                  plan.own.begin + index / plan.chosen);
    });
    const Lister lister(plan, blocks, 0, words);
    core.each_team(lister.kJobs, [&](auto& team, int job) { lister.run(team, job, tally, new_tally); });
  }
};

}  // namespace vdcores::experts
