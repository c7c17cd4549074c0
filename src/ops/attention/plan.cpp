#include "ops/attention/plan.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>
#include <queue>
#include <tuple>
#include <utility>
#include <vector>

#include "base/require.h"

namespace vdcores {
namespace {

// Costs count positions that a single token reads, and those of large heads several times.
constexpr int kPieceCost = 96;     // of starting a piece and joining its warps
constexpr int kCutMultiple = 64;   // a whole chunk, for any head size
constexpr int kShortestCut = 128;  // below it, the merge costs more than the cut saves

int position_cost(const AttentionShape& shape) { return greater(1, shape.dim / kLargestSmallHead); }

int64_t cost_of(const AttentionShape& shape, const Piece& piece) {
  const int64_t positions = int64_t{piece.end - piece.begin} * position_cost(shape);
  return kPieceCost + (piece.queries.count > 1 ? 2 * positions : positions);
}

/// Calls `visit(sequence, row, piece)` for KV head 0 of every uncut piece, with its positions set.
template <class Visit>
void each_whole_piece(const AttentionShape& shape, std::span<const AttentionSequence> sequences, int cores,
                      Visit visit) {
  // Where cores would stay idle, a piece gets one warpgroup instead of two, and ends sooner.
  int most_tokens = tiles_in_piece(shape.dim) * shape.args().tile_tokens();
  int halves = 0;
  for (const AttentionSequence& sequence : sequences) halves += ceil_div(sequence.rows, most_tokens / 2);
  if (halves * shape.kv_heads <= cores) most_tokens /= 2;
  int first_row = 0;
  for (const AttentionSequence& sequence : sequences) {
    for (int token = 0; token < sequence.rows; token += most_tokens) {
      Piece piece{.queries = {first_row + token, std::min(most_tokens, sequence.rows - token)},
                  .cache_row = -1};
      piece.position = sequence.position + token;
      piece.is_prompt = piece.queries.count > 1;
      piece.begin = std::max(0, piece.position + 1 - shape.window) / kPageRows * kPageRows;
      piece.end = piece.position + piece.queries.count;
      piece.pages = {sequence.pages + piece.begin / kPageRows, ceil_div(piece.end - piece.begin, kPageRows)};
      visit(sequence, piece);
    }
    first_row += sequence.rows;
  }
}

struct Dealt {
  int share = 0;
  int kv_head = 0;
  Piece piece;
};

/// Gives the costliest piece left to the share with the least work, until none is left.
void deal_whole(const AttentionShape& shape, std::vector<Dealt*> pieces, std::vector<int64_t>& loads) {
  std::ranges::sort(pieces, {},
                    [&](const Dealt* dealt) { return std::pair{-cost_of(shape, dealt->piece), dealt}; });
  using Entry = std::pair<int64_t, int>;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> lightest;
  for (int share = 0; share < std::ssize(loads); ++share) lightest.emplace(0, share);
  for (Dealt* dealt : pieces) {
    dealt->share = lightest.top().second;
    lightest.pop();
    lightest.emplace(loads[dealt->share] += cost_of(shape, dealt->piece), dealt->share);
  }
}

/// Takes the first `positions` off a one-token piece.
Piece cut_front(Piece& rest, int positions) {
  Piece front = rest;
  front.end = rest.begin += positions;
  front.pages.count = positions / kPageRows;
  front.cache_row = -1;
  rest.pages.first += front.pages.count;
  rest.pages.count -= front.pages.count;
  return front;
}

/// Deals prompts whole, then fills each share up to the average with cuts of the single tokens' pieces.
/// The cuts of a piece follow one another in the result.
std::vector<Dealt> deal_with_cuts(const AttentionShape& shape, std::vector<Dealt> pieces, int shares) {
  std::vector<Dealt*> prompts;
  int64_t left = 0;
  for (Dealt& dealt : pieces) {
    left += cost_of(shape, dealt.piece);
    if (dealt.piece.queries.count > 1) prompts.push_back(&dealt);
  }
  std::vector<int64_t> loads(shares);
  deal_whole(shape, prompts, loads);

  std::vector<Dealt> all;
  int share = 0;
  const auto fair_load = [&] {
    return std::max<int64_t>(kPieceCost + kShortestCut, left / (shares - share) + kPieceCost);
  };
  int64_t limit = fair_load();
  for (Dealt& rest : pieces) {
    while (rest.piece.queries.count == 1 && share + 1 < shares &&
           loads[share] + cost_of(shape, rest.piece) > limit + kCutMultiple / 2) {
      const int64_t room =
          (limit - loads[share] - kPieceCost + kCutMultiple / 2) / kCutMultiple * kCutMultiple;
      const int64_t positions = room / position_cost(shape);
      if (room >= kShortestCut && positions < rest.piece.end - rest.piece.begin) {
        all.push_back({share, rest.kv_head, cut_front(rest.piece, static_cast<int>(positions))});
        left -= room;
      }
      left -= loads[share++];
      limit = fair_load();
    }
    if (rest.piece.queries.count == 1) loads[rest.share = share] += cost_of(shape, rest.piece);
    all.push_back(rest);
  }
  return all;
}

/// Points the pieces at rows of the partial results, and lists for each row and KV head which it has.
void write_merges(const AttentionPlan& plan, std::vector<Dealt>& pieces, StepTable& table) {
  const int kv_heads = plan.shape().kv_heads;
  std::vector<Run> runs(size_t{1} * plan.rows() * kv_heads);
  int next_row = 0;
  for (auto& [share, kv_head, piece] : pieces) {
    piece.out_row = next_row;
    piece.out_col = 0;
    for (int token = 0; token < piece.queries.count; ++token, ++next_row)
      if (Run& run = runs[(piece.queries.first + token) * kv_heads + kv_head]; run.count++ == 0)
        run.first = next_row;
  }
  std::vector<Merge> merges;
  for (int block = 0; block < plan.merge_blocks(); ++block)
    for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
      const Span rows = plan.merge_rows(block);
      merges.clear();
      for (int row = 0; row < rows.size; ++row)
        if (const Run& run = runs[(rows.begin + row) * kv_heads + kv_head]; run.count > 0)
          merges.push_back({run, row});
      table.set_list<Merge>(plan.merge_list(block, kv_head), merges);
    }
}

/// Makes even one token a prompt, whose blocks of two pages begin at an even page. The page before a window
/// may be gone, and no query sees it, so the next one stands in for it.
void put_in_order(Piece& piece, StepTable& table) {
  piece.is_prompt = true;
  if (piece.begin / kPageRows % 2 == 0) return;
  std::vector<int32_t> pages = {table.words()[piece.pages.first]};
  std::ranges::copy(table.words().subspan(piece.pages.first, piece.pages.count), std::back_inserter(pages));
  piece.begin -= kPageRows;
  piece.pages = {table.append<int32_t>(pages), piece.pages.count + 1};
}

/// Widens a piece's query to the whole groups that hold it and the earlier rows of its sequence.
void take_groups_of_rows(Piece& piece, int group) {
  const int last = piece.queries.first, first = last - piece.earlier;
  piece.skipped = static_cast<int16_t>(first % group);
  piece.queries.first = first / group;
  piece.queries.count = last / group + 1 - first / group;
}

int cache_row(const StepTable& table, const AttentionSequence& sequence, int position) {
  return table.words()[sequence.pages + position / kPageRows] * kPageRows + position % kPageRows;
}

}  // namespace

void AttentionShape::check() const {
  require(kv_heads > 0 && heads % kv_heads == 0 && group() >= 1 && group() <= kLargestGroup,
          "attention takes 1 to 16 query heads for each KV head, not {} for {}", heads, kv_heads);
  require(is_large_head(dim) || (dim >= 16 && dim <= kLargestSmallHead && dim % 16 == 0),
          "attention takes heads of 16 to 128 in steps of 16, of 256 or of 512, not {}", dim);
  require(!gated || is_large_head(dim), "attention applies gates to heads of 256 or 512, not {}", dim);
}

AttentionArgs AttentionShape::args() const {
  return {.group = group(),
          .dim = dim,
          .window = window,
          .in_order = in_order,
          .fp8 = fp8_cache,
          .gated = gated,
          .key_is_value = key_is_value,
          .borrows_cache = borrows_cache};
}

AttentionPlan::AttentionPlan(const AttentionShape& shape, AttentionMode mode, int rows, bool splits,
                             int cores, TableLayout& layout)
    : shape_(shape),
      mode_(mode),
      rows_(rows),
      splits_(splits),
      shares_(splits ? cores : std::min(cores, rows * shape.kv_heads)),
      piece_lists_(layout.reserve(shares_ * kWordsOf<ListHead>)),
      merge_lists_(layout.reserve(splits ? merge_blocks() * shape.kv_heads * kWordsOf<ListHead> : 0)),
      row_places_(layout.reserve(is_fused() ? 0 : rows * kWordsOf<RowPlace>)) {
  shape.check();
  require(!is_ordered() || shape.window >= kPageRows,
          "deterministic attention needs a window of at least {} positions, not {}", kPageRows, shape.window);
}

// In order, a piece may read the first page of its window twice, so that page must have no fresh rows.
bool AttentionPlan::is_fused() const {
  if (!is_ordered()) return is_decode() || (fills_all_rows() && shape_.is_plain);
  return fills_all_rows() && shape_.is_plain && shape_.window >= kPageRows + kMostFreshRows;
}

int AttentionPlan::row_group() const {
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(lesser(rows_, 8))));
}

int64_t AttentionPlan::imbalance_bytes(const AttentionShape& shape,
                                       std::span<const AttentionSequence> sequences, int cores) {
  int64_t count = 0, total = 0, longest = 0, shortest = INT64_MAX;
  each_whole_piece(shape, sequences, cores, [&](const AttentionSequence&, const Piece& piece) {
    total += shape.kv_heads * cost_of(shape, piece);
    if (piece.queries.count > 1) return;
    count += shape.kv_heads;
    longest = std::max(longest, cost_of(shape, piece));
    shortest = std::min(shortest, cost_of(shape, piece));
  });
  if (count == 0) return 0;
  const int64_t busiest = std::max(longest, ceil_div<int64_t>(count, cores) * shortest);
  return std::max<int64_t>(0, busiest - total / cores - kPieceCost) * shape.cached_cols() *
         int{sizeof(bf16)} / position_cost(shape);
}

// A merge is one more hop. A core reads about this much in that time.
bool AttentionPlan::is_worth_splitting(const AttentionShape& shape,
                                       std::span<const AttentionSequence> sequences, int cores,
                                       const Schedule& schedule) {
  constexpr int kDefaultKib = 256;
  const int64_t kib = schedule.split_above_kib > 0 ? schedule.split_above_kib : kDefaultKib;
  return schedule.balance_attention && !schedule.deterministic &&
         imbalance_bytes(shape, sequences, cores) > kib * 1024;
}

void AttentionPlan::write(std::span<const AttentionSequence> sequences, StepTable& table) const {
  const AttentionArgs args = shape_.args();
  int row = 0;
  for (const AttentionSequence& sequence : sequences) {
    require(sequence.rows > 0 && row + sequence.rows <= rows_ && (!fills_all_rows() || sequence.rows == 1) &&
                sequence.earlier <= lesser(row, kMostFreshRows - 1),
            "the step's sequences do not fit its program of {} rows", rows_);
    for (int position = sequence.position; position < sequence.position + sequence.rows; ++position, ++row)
      if (!is_fused()) table.set(row_place(row), RowPlace{position, cache_row(table, sequence, position)});
  }
  require(!fills_all_rows() || row == rows_, "a decode step needs all of its {} rows", rows_);
  for (; row < rows_; ++row) table.set(row_place(row), RowPlace{0, -1});

  std::vector<Dealt> pieces;
  each_whole_piece(shape_, sequences, shares_, [&](const AttentionSequence& sequence, Piece piece) {
    piece.earlier = static_cast<int16_t>(sequence.earlier);
    if (is_fused() && !shape_.borrows_cache) piece.cache_row = cache_row(table, sequence, piece.position);
    if (is_ordered()) put_in_order(piece, table);
    piece.out_row = piece.queries.first;
    for (int kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
      piece.pages.column = kv_head * shape_.cached_cols();
      piece.queries.column = kv_head * (is_fused() ? args.slice_cols() : args.prepared_cols());
      piece.out_col = kv_head * args.group * args.dim;
      pieces.push_back({0, kv_head, piece});
    }
  });
  if (splits_) {
    pieces = deal_with_cuts(shape_, std::move(pieces), shares_);
    write_merges(*this, pieces, table);
  } else {
    std::vector<Dealt*> all(pieces.size());
    std::iota(all.begin(), all.end(), pieces.data());
    std::vector<int64_t> loads(shares_);
    deal_whole(shape_, std::move(all), loads);
  }

  std::ranges::sort(pieces, {}, [](const Dealt& dealt) {
    return std::tuple{dealt.share, !dealt.piece.is_prompt, dealt.piece.queries.first, dealt.kv_head,
                      dealt.piece.begin};
  });
  if (is_fused() && !is_decode())
    for (Dealt& dealt : pieces) take_groups_of_rows(dealt.piece, row_group());
  std::vector<Piece> list;
  for (auto dealt = pieces.begin(); dealt != pieces.end();) {
    const int share = dealt->share;
    for (list.clear(); dealt != pieces.end() && dealt->share == share; ++dealt) list.push_back(dealt->piece);
    table.set_list<Piece>(piece_list(share), list);
  }
}

}  // namespace vdcores
