// Draws a token from each row of logits. A row is cut into slices, which stay on their cores through
// every pass: score, three rounds of weighing for each search, and draw.
#pragma once

#include "graph/graph.h"
#include "ops/sampling/records.h"

namespace vdcores::sampling {

constexpr int kMostSearches = 2;

/// The fixed part of the step table has one of these for each row. All zeros is a valid one.
struct TableRow {
  Options options;
  ListHead entries;  // of `Entry`
  ListHead mask;     // a bit for each token, or empty
  ListHead usages;   // a `Run` of the slot's one row if its counts are to be read, or empty
};

constexpr int kTableRowWords = kWordsOf<TableRow>;

/// The columns of `Tensors::scores` and `Tensors::usages`.
constexpr int padded_vocab(int vocab) { return round_up(vocab, Four<float>::kSize); }

/// All are external, and have at least a row, or else a column, for each row that is drawn.
struct Tensors {
  Value logits;
  Value scores;      // working memory; as state it is loaded ahead of the histograms
  Value usages;      // a row for each slot
  Value last_drawn;  // a column for each slot
  Value tokens;      // one row
  Value outcomes;    // rows of `Outcome`
  Value carried;     // only for `ScoreDraftRows`: `tokens` as they were, and the drafts behind them
};

/// No row may need more than `searches` searches. Only tokens below `drawable` are drawn or ranked.
void draw_tokens(Graph& graph, const Tensors& tensors, int rows, int searches, int drawable);

}  // namespace vdcores::sampling
