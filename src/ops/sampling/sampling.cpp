#include "ops/sampling/sampling.h"

#include <cstddef>

#include "ops/sampling/draw.h"

namespace vdcores::sampling {
namespace {

/// One task of a pass.
struct Slice {
  int row, index;
  Span tokens;  // padded

  int word(size_t member) const { return row * kTableRowWords + static_cast<int>(member / sizeof(int32_t)); }
  Range options() const { return Range::table(word(offsetof(TableRow, options)), 1); }
  Range of(Value value) const {
    return value.at({row, 1}, tokens.clipped(value.cols)).in_chunks(1, kChunkTokens);
  }
  /// Its own record in a value that has one for each slice.
  Range record(Value value, int words) const { return value.at({row, 1}, Span{index, 1}.scaled(words)); }
  Range whole_row(Value value) const { return value.row_range({row, 1}); }
};

class Passes {
 public:
  Passes(Graph& graph, int rows, int vocab, bool searches) : graph_(graph), rows_(rows), vocab_(vocab) {
    // Every slice of a row reads the histograms of all, so more than these cost more than they save.
    constexpr int kMostSlices = 32, kMostSearchedSlices = 24;
    const int most = lesser(searches ? kMostSearchedSlices : kMostSlices, ceil_div(vocab, kChunkTokens / 2));
    slices_ = greater(ceil_div(vocab, kLongestSlice), lesser(most, graph.machine().cores / rows));
  }

  Value records(std::string name, int words) const {
    return graph_.result(std::move(name), rows_, slices_ * words);
  }

  /// Adds an operator whose tasks `add_task(tasks, slice)` makes.
  template <class Handler, class AddTask>
  void add(std::string name, AddTask add_task) const {
    graph_.add<Handler>(std::move(name), [*this, add_task](Tasks<Handler>& tasks) {
      tasks.need_scratch(sizeof(typename Handler::Scratch));
      for (int row = 0; row < rows_; ++row)
        for (int index = 0; index < slices_; ++index) add_task(tasks, Slice{row, index, tokens_of(index)});
    });
  }

 private:
  Span tokens_of(int slice) const {
    constexpr int kLine = 32;  // tokens in a cache line
    return Span{0, ceil_div(vocab_, kLine)}.part(slice, slices_).scaled(kLine).clipped(padded_vocab(vocab_));
  }

  Graph& graph_;
  int rows_, vocab_, slices_;
};

}  // namespace

void draw_tokens(Graph& graph, const Tensors& tensors, int rows, int searches, int drawable) {
  const Passes passes(graph, rows, tensors.logits.cols, searches > 0);
  const Value scores = graph.updated(tensors.scores), usages = graph.updated(tensors.usages);
  Value extremes = passes.records("extremes", Extremes::kWords), histograms;
  const Value uncounted = tensors.carried ? tensors.carried : tensors.last_drawn;
  const auto score = [=](auto& tasks, const Slice& slice) {
    const Gather slot{.list = slice.word(offsetof(TableRow, usages)), .record_words = kWordsOf<Run>};
    tasks.add({slice.tokens.begin, drawable}, slice.options(),
              Range::table(slice.word(offsetof(TableRow, entries))),
              Range::table(slice.word(offsetof(TableRow, mask))), uncounted.all(), slice.of(tensors.logits),
              slice.of(tensors.usages).gathered(slot), slice.of(scores),
              usages.col_range(slice.tokens).covering(Coverage::kSparse),
              slice.record(extremes, Extremes::kWords));
  };
  tensors.carried ? passes.add<ScoreDraftRows>("score", score) : passes.add<ScoreTokens>("score", score);

  const int rounds = searches * kRoundsPerSearch;
  for (int round = 0; round < rounds; ++round) {
    const Value next = passes.records(fmt::format("histograms.{}", round), Histogram::kWords);
    passes.add<WeighTokens>(fmt::format("weigh.{}", round), [=](auto& tasks, const Slice& slice) {
      tasks.add({round}, slice.options(), slice.whole_row(extremes), slice.whole_row(histograms),
                slice.of(scores), slice.record(next, Histogram::kWords));
    });
    extremes = {};
    histograms = next;
  }

  const Value draws = passes.records("draws", Outcome::kWords);
  passes.add<DrawInSlice>("draw", [=](auto& tasks, const Slice& slice) {
    tasks.add({slice.tokens.begin, drawable, rounds}, slice.options(), slice.whole_row(extremes),
              slice.whole_row(histograms), slice.of(scores), slice.of(tensors.logits),
              slice.record(draws, Outcome::kWords));
  });

  const Value tokens = graph.updated(tensors.tokens), last_drawn = graph.updated(tensors.last_drawn),
              outcomes = graph.updated(tensors.outcomes);
  graph.add<JoinDraws>("join", [=](Tasks<JoinDraws>& tasks) {
    tasks.need_scratch(sizeof(JoinDraws::Scratch));
    for (int row = 0; row < rows; ++row)
      tasks.add({}, Slice{row}.options(), draws.row_range({row, 1}), tokens.col_range({row, 1}),
                last_drawn.all().covering(Coverage::kSparse), outcomes.row_range({row, 1}));
  });
}

}  // namespace vdcores::sampling
