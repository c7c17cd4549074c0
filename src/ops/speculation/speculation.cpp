#include "ops/speculation/speculation.h"

#include <vector>

namespace vdcores::speculation {
namespace {

constexpr int kSliceCols = 1024;

/// Whole chunks of a row, in up to `most` slices.
std::vector<Span> slices_of(int cols, int most) {
  const int chunks = ceil_div(cols, kSliceCols);
  std::vector<Span> slices(lesser(chunks, greater(1, most)));
  for (int index = 0, count = static_cast<int>(slices.size()); index < count; ++index)
    slices[index] = Span{0, chunks}.part(index, count).scaled(kSliceCols).clipped(cols);
  return slices;
}

}  // namespace

void choose_drafts(Graph& graph, Value logits, Value ids, int choices, int drawable, Value carried) {
  constexpr int kWords = SearchDraftLogits::kWords;
  const std::vector<Span> slices = slices_of(logits.cols, graph.machine().cores / logits.rows);
  const auto choice_of = [=](int row) { return Range::table(choices + row * kWordsOf<DraftChoice>, 1); };
  const Value best = graph.result("draft.best", logits.rows, static_cast<int>(slices.size()) * kWords);
  graph.add<SearchDraftLogits>("draft.search", [=](Tasks<SearchDraftLogits>& tasks) {
    for (int row = 0; row < logits.rows; ++row)
      for (int index = 0; const Span cols : slices)
        tasks.add({cols.begin, drawable, static_cast<bool>(ids)}, choice_of(row),
                  logits.at({row, 1}, cols).in_chunks(1, kSliceCols),
                  ids.col_range(cols).in_chunks(1, kSliceCols),
                  best.at({row, 1}, Span{index++, 1}.scaled(kWords)));
  });
  const Value drafts = graph.updated(carried);
  graph.add<ChooseDraft>("draft.choose", [=](Tasks<ChooseDraft>& tasks) {
    for (int row = 0; row < logits.rows; ++row)
      tasks.add({}, choice_of(row), best.row_range({row, 1}), drafts.all().covering(Coverage::kSparse));
  });
}

void accept_drafts(Graph& graph, const AcceptanceTensors& tensors) {
  constexpr int kTokens = AcceptanceTable::kTokens, kDrafted = AcceptanceTable::kDrafted,
                kPenalized = AcceptanceTable::kPenalized;
  const Value accepted = graph.updated(tensors.accepted), usages = graph.updated(tensors.usages),
              last_drawn = graph.updated(tensors.last_drawn);
  graph.add<AcceptDrafts>("accept", [=](Tasks<AcceptDrafts>& tasks) {
    tasks.add({}, Range::table(kDrafted), Range::table(kTokens), tensors.carried.all(),
              accepted.all().covering(Coverage::kSparse));
  });
  graph.add<CountAccepted>("count", [=](Tasks<CountAccepted>& tasks) {
    for (const Span cols : slices_of(usages.cols, tasks.cores()))
      tasks.add({cols.begin}, Range::table(kPenalized), Range::table(kTokens), tensors.carried.all(),
                tensors.usages.at({0, 1}, cols)
                    .in_chunks(1, kSliceCols)
                    .gathered({.list = kPenalized, .record_words = kWordsOf<Verified>}),
                usages.col_range(cols).covering(Coverage::kSparse),
                last_drawn.all().covering(Coverage::kSparse));
  });
}

}  // namespace vdcores::speculation
