// The likeliest token of each row of logits, and its log-probability. Slices of a row are summed up
// on many cores, and one more task joins their summaries.
#pragma once

#include "ops/linear/linear.h"

namespace vdcores {

/// What is known of some logits. Token ids are below 2^24, so a float holds them exactly.
struct LogitSummary {
  static constexpr int kWords = 4;

  float top = kVeryNegative;
  float total = 0;             // of exp(logit - top)
  float best = kVeryNegative;  // among the tokens that may be drawn
  float token = 0;

  VD_DEVICE void add(const LogitSummary& other) {
    constexpr float kNegligible = -20;
    if (other.top > top) {
      total = total * exponential(top - other.top) + other.total;
      top = other.top;
    } else if (!(other.top - top < kNegligible)) {
      total += other.total * exponential(other.top - top);
    }
    if (other.best > best) best = other.best, token = other.token;
  }

  /// Four neighbours, from token `first` on. It has no branch, which suits a GPU.
  VD_DEVICE void add(const float (&logits)[4], int first, int drawable) {
    const float new_top = fmaxf(fmaxf(top, logits[0]), fmaxf(fmaxf(logits[1], logits[2]), logits[3]));
    total *= exponential(top - new_top);
    top = new_top;
    VD_UNROLL
    for (int i = 0; i < 4; ++i) {
      total += exponential(logits[i] - top);
      if (first + i < drawable && logits[i] > best) best = logits[i], token = static_cast<float>(first + i);
    }
  }

  /// Of all threads. Ties go to the lowest token.
  template <class Core>
  VD_DEVICE LogitSummary joined(Core& core) const {
    const float all_top = core.max(top), all_best = core.max(best);
    return {all_top, core.sum(total * exponential(top - all_top)), all_best,
            -core.max(best == all_best ? -token : kVeryNegative)};
  }
};

struct SummarizeLogits {
  static constexpr auto kName = "summarize_logits";
  struct Args {
    int first_token;
    int drawable;  // tokens below this may be chosen
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Stream<float, Core> logits, Sink summary) {
    LogitSummary mine;
    while (logits.has_next()) {
      const Tile<float> tile = logits.next();
      const int fours = Core::kIsGpu ? tile.cols / 4 : 0, first = args.first_token + tile.first_col;
      core.each(fours, [&](int four) {
        const Pair* pairs = reinterpret_cast<const Pair*>(tile.data) + 2 * four;
        mine.add({pairs[0].first, pairs[0].second, pairs[1].first, pairs[1].second}, first + 4 * four,
                 args.drawable);
      });
      core.each(tile.cols - 4 * fours, [&](int rest) {
        const int col = 4 * fours + rest, token = first + col;
        const float logit = tile(0, col);
        mine.add({logit, 1, token < args.drawable ? logit : kVeryNegative, static_cast<float>(token)});
      });
    }
    const LogitSummary all = mine.joined(core);
    summary.fill(core, [&](int /*row*/, int col) {
      return col == 0 ? Pair{all.top, all.total} : Pair{all.best, all.token};
    });
  }
};

struct ChooseGreedily {
  static constexpr auto kName = "choose_greedily";
  struct Args {};

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& /*args*/, Held<float> summaries, IndexSink token,
                      Sink logprob) {
    core.each_team(1, [&](auto& team, int /*item*/) {
      LogitSummary mine;
      const auto* parts = reinterpret_cast<const LogitSummary*>(summaries.values());
      team.each(summaries.cols / LogitSummary::kWords, [&](int part) { mine.add(parts[part]); });
      const LogitSummary all = mine.joined(team);
      if (!team.leads()) return;
      token.put(0, 0, static_cast<int32_t>(all.token));
      const float log_total = all.top + logarithm(all.total);  // as the sampler takes it off its logits
      logprob.put_pair(0, 0, {all.best - log_total, log_total});
    });
  }
};

#if VD_HOST
struct GreedyChoice {
  Value tokens;    // one row, with a column for each row of the logits
  Value logprobs;  // for each row: the token's log-probability, and the row's log-sum-exp
};

inline GreedyChoice choose_greedily(Graph& graph, const std::string& name, Value logits, int drawable) {
  constexpr int kChunkCols = 1024;
  const int chunks = ceil_div(logits.cols, kChunkCols);
  const int rows = graph.schedule().deterministic ? 16 : logits.rows;  // slices decide the order of a sum
  const int slices = lesser(chunks, greater(1, graph.machine().cores / rows));
  // Where products are wide, the small ring has large slots anyway. A thread gets the same logits in either.
  const int chunk_cols = logits.rows > 2 * kNarrowRows ? kChunkBytes / int{sizeof(float)} : kChunkCols;
  const Value summaries = graph.result(name + ".summaries", logits.rows, slices * LogitSummary::kWords);
  graph.add<SummarizeLogits>(name, [=](Tasks<SummarizeLogits>& tasks) {
    for (int row = 0; row < logits.rows; ++row)
      for (int slice = 0; slice < slices; ++slice) {
        const Span cols = Span{0, chunks}.part(slice, slices).scaled(kChunkCols).clipped(logits.cols);
        tasks.add({cols.begin, drawable}, logits.at({row, 1}, cols).in_chunks(1, chunk_cols),
                  summaries.at({row, 1}, Span{slice, 1}.scaled(LogitSummary::kWords)));
      }
  });
  const GreedyChoice choice{graph.result(name + ".tokens", 1, logits.rows),
                            graph.result(name + ".logprobs", logits.rows, 2)};
  graph.add<ChooseGreedily>(name, [=](Tasks<ChooseGreedily>& tasks) {
    for (int row = 0; row < logits.rows; ++row)
      tasks.add({}, summaries.row_range({row, 1}), choice.tokens.col_range({row, 1}),
                choice.logprobs.row_range({row, 1}));
  });
  return choice;
}
#endif

}  // namespace vdcores
