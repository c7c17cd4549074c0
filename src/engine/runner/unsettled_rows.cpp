#include "engine/runner/unsettled_rows.h"

#include <cstddef>
#include <cstring>
#include <vector>

#include "ops/sequence/handlers.h"

namespace vdcores {
namespace {

class PositionVarier {
 public:
  PositionVarier(const StateCounts& state, std::span<const StepSequence* const> owners, StepTable& table,
                 PatchedTables& patched)
      : state_(state), owners_(owners), table_(table), patched_(patched) {}

  void vary_attention(const AttentionPlan& plan) {
    const bool counts_groups = plan.is_fused() && !plan.is_decode();
    for (int share = 0; share < plan.shares(); ++share)
      each_listed<Piece>(plan.piece_list(share), [&](int word, const Piece& piece) {
        const int first = piece.queries.first;
        if (const auto* owner = unsettled_owner(
                counts_groups ? first * plan.row_group() + piece.skipped + piece.earlier : first))
          vary_piece(plan, *owner, word, piece);
      });
    if (plan.is_fused()) return;
    each_row([&](int row, const StepSequence& owner) {
      const int word = plan.row_place(row), position = read<RowPlace>(word).position;
      move(word_of(word, offsetof(RowPlace, position)), owner);
      patched_.vary(word_of(word, offsetof(RowPlace, cache_row)), owner,
                    [&](int accepted) { return cache_row(plan, owner, position + accepted); });
    });
  }

  void vary_delta_rule(const DeltaPlan& plan) {
    for (int lane = 0; lane < plan.lanes(); ++lane)
      each_listed<delta::Piece>(plan.piece_list(lane), [&](int word, const delta::Piece& piece) {
        if (const auto* owner = unsettled_owner(piece.first_row))
          move(word_of(word, offsetof(delta::Piece, position)), *owner);
      });
  }

  void vary_row_records(const StepFormat& format) {
    each_row([&](int row, const StepSequence& owner) {
      const int word = format.row_records + row * kWordsOf<RowInSequence>, ring = format.kept_rows;
      move(word_of(word, offsetof(RowInSequence, position)), owner);
      for (const int in_ring :
           {word_of(word, offsetof(RowInSequence, kept_in)), format.row_blocks.begin + row})
        if (const int place = read<int32_t>(in_ring); place >= 0)
          patched_.vary(in_ring, owner,
                        [&](int accepted) { return place / ring * ring + (place + accepted) % ring; });
    });
  }

 private:
  // The cuts of a context stay where they are. Only the first moves with the window, and only the last grows.
  void vary_piece(const AttentionPlan& plan, const StepSequence& owner, int word, Piece piece) {
    const int window = plan.shape().window, block = plan.is_ordered() ? 2 * kPageRows : kPageRows;
    const auto begin = [&](int accepted) {
      return std::max(piece.begin, std::max(0, piece.position + accepted + 1 - window) / block * block);
    };
    const auto end = [&](int accepted) { return piece.end + (piece.end > piece.position ? accepted : 0); };
    const auto vary = [&](size_t member, auto value) { patched_.vary(word_of(word, member), owner, value); };

    // A piece whose first block begins before its window has a list of its own, which ends with its pages.
    if (piece.begin / kPageRows < first_page_in_window(window, piece.position)) {
      const auto listed = table_.words().subspan(piece.pages.first, piece.pages.count);
      std::vector<PageId> pages(listed.begin(), listed.end());
      if (pages_for(end(owner.unsettled)) > pages_for(piece.end))
        pages.push_back(cache_row(plan, owner, end(owner.unsettled) - 1) / kPageRows);
      piece.pages.first = table_.append<PageId>(pages);
      table_.set(word, piece);
    }
    vary(offsetof(Piece, pages.first),
         [&](int accepted) { return piece.pages.first + (begin(accepted) - piece.begin) / kPageRows; });
    vary(offsetof(Piece, pages.count),
         [&](int accepted) { return pages_for(end(accepted) - begin(accepted)); });
    vary(offsetof(Piece, begin), begin);
    vary(offsetof(Piece, end), end);
    move(word_of(word, offsetof(Piece, position)), owner);
    if (piece.cache_row >= 0)
      vary(offsetof(Piece, cache_row),
           [&](int accepted) { return cache_row(plan, owner, piece.position + accepted); });
  }

  void move(int word, const StepSequence& owner) {
    patched_.vary(word, owner,
                  [position = read<int32_t>(word)](int accepted) { return position + accepted; });
  }

  [[nodiscard]] int cache_row(const AttentionPlan& plan, const StepSequence& owner, int position) const {
    const int window = plan.shape().window, pool = state_.pool_of(window), page = position / kPageRows;
    const PageId id = pool < 0
                          ? owner.pages[page]
                          : owner.window_pages[pool][page - first_page_in_window(window, owner.position)];
    return id * kPageRows + position % kPageRows;
  }

  [[nodiscard]] const StepSequence* unsettled_owner(int row) const {
    return row < std::ssize(owners_) && owners_[row]->unsettled > 0 ? owners_[row] : nullptr;
  }

  template <class Record>
  [[nodiscard]] Record read(int word) const {
    Record record;
    std::memcpy(&record, &table_.words()[word], sizeof record);
    return record;
  }

  template <class Record, class Visit>
  void each_listed(int head, Visit visit) const {
    const auto [offset, count] = read<ListHead>(head);
    for (int word = offset; word < offset + count * kWordsOf<Record>; word += kWordsOf<Record>)
      visit(word, read<Record>(word));
  }

  template <class Visit>
  void each_row(Visit visit) const {
    for (int row = 0; row < std::ssize(owners_); ++row)
      if (const auto* owner = unsettled_owner(row)) visit(row, *owner);
  }

  const StateCounts& state_;
  std::span<const StepSequence* const> owners_;
  StepTable& table_;
  PatchedTables& patched_;
};

}  // namespace

void vary_positions(const StepFormat& format, const StateCounts& state,
                    std::span<const StepSequence* const> owners, StepTable& table, PatchedTables& patched) {
  PositionVarier varier(state, owners, table, patched);
  for (const auto& [shape, plan] : format.attention) varier.vary_attention(plan);
  for (const auto& [shape, plan] : format.delta) varier.vary_delta_rule(plan);
  if (format.row_blocks.size > 0) varier.vary_row_records(format);
}

}  // namespace vdcores
