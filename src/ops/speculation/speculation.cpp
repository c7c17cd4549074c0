#include "ops/speculation/speculation.h"

#include <cstddef>
#include <vector>

#include "graph/step_table.h"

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

Value accept_drafts(Graph& graph, const AcceptanceTensors& tensors) {
  using Table = AcceptanceTable;
  const Value drawn = graph.result("drawn", 1, tensors.accepted.cols * kWordsOf<Drawn>);
  const Value accepted = graph.updated(tensors.accepted), tables = graph.updated(tensors.tables),
              usages = graph.updated(tensors.usages), last_drawn = graph.updated(tensors.last_drawn);
  graph.add<AcceptDrafts>("accept", [=](Tasks<AcceptDrafts>& tasks) {
    tasks.add({}, Range::table(Table::kDrafts), tensors.carried.all(), drawn.all(),
              accepted.all().covering(Coverage::kSparse));
  });
  graph.add<PatchTables>("patch", [=](Tasks<PatchTables>& tasks) {
    for (int part = 0; part < tasks.cores(); ++part)
      tasks.add({part, tasks.cores()}, Range::table(Table::kPatches), Range::table(Table::kChoices),
                drawn.all(), tables.all().covering(Coverage::kSparse));
  });
  graph.add<CountAccepted>("count", [=](Tasks<CountAccepted>& tasks) {
    for (const Span cols : slices_of(usages.cols, tasks.cores()))
      tasks.add({cols.begin}, Range::table(Table::kUncounted), drawn.all(),
                tensors.usages.at({0, 1}, cols)
                    .in_chunks(1, kSliceCols)
                    .gathered({.list = Table::kUncounted, .record_words = kWordsOf<Uncounted>}),
                usages.col_range(cols).covering(Coverage::kSparse),
                last_drawn.all().covering(Coverage::kSparse));
  });
  // The first quarter of the cores is left to lookups, which take longest.
  const int cores = graph.machine().cores;
  graph.confine({static_cast<int>(graph.nodes().size()) - 2, 2}, {cores / 4, cores - cores / 4});
  return drawn;
}

void look_up_drafts(Graph& graph, const LookupTensors& tensors, LookUpDrafts::Args lengths) {
  const Value texts = graph.updated(tensors.texts), carried = graph.updated(tensors.carried),
              matched = graph.updated(tensors.matched);
  graph.add<LookUpDrafts>("look_up", [=](Tasks<LookUpDrafts>& tasks) {
    tasks.need_scratch(sizeof(LookUpDrafts::Scratch));
    for (int row = 0; row < texts.rows; ++row) {
      const auto word = [&](size_t member) { return word_of(LookupRow::first_word(row), member); };
      tasks.pin_to(row % tasks.machine().cores);
      tasks.add(lengths, Range::table(word(offsetof(LookupRow, text)), 1),
                Range::table(word(offsetof(LookupRow, recent))), tensors.drawn.all(),
                tensors.texts.at({0, 1}, {0, Text::kTileTokens})
                    .in_chunks(1, Text::kTileTokens)
                    .gathered({.list = word(offsetof(LookupRow, tiles)), .record_words = kWordsOf<Run>}),
                texts.all().covering(Coverage::kSparse), carried.all().covering(Coverage::kSparse),
                matched.all().covering(Coverage::kSparse));
    }
  });
}

}  // namespace vdcores::speculation
