// Deals each step's attention over the cores. The program has a task for each share; what the share
// does is a list in the step table.
#pragma once

#include <climits>
#include <span>

#include "base/layout.h"
#include "graph/schedule.h"
#include "graph/step_table.h"
#include "ops/attention/records.h"

namespace vdcores {

constexpr int kNoWindow = INT_MAX / 2;

/// Whether attention can turn so many pairs of a head's columns itself.
inline bool can_rotate(int pairs, int dim) { return pairs > 0 && pairs % 8 == 0 && 2 * pairs <= dim; }

struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;
  int dim = 0;
  int window = kNoWindow;
  bool fp8_cache = false;
  bool gated = false, key_is_value = false, borrows_cache = false;  // see `AttentionArgs`
  bool is_plain = false;  // the heads are known to need only what `HeadRotator` does, and to have no sinks
  bool in_order = false;  // sums have the order of `AttentionMode::kOrdered` in every mode

  int group() const { return heads / kv_heads; }
  /// Of a KV head in the cache.
  int cached_cols() const { return fp8_cache ? dim : 2 * dim; }
  /// As far as the shape decides them.
  AttentionArgs args() const;
  /// Throws `InputError` unless the handlers can do it.
  void check() const;
  auto operator<=>(const AttentionShape&) const = default;
};

/// One sequence's rows in a step. Sequences follow one another from row 0.
struct AttentionSequence {
  int rows = 0;
  int position = 0;  // of the first
  int pages = 0;     // the word offset of its page list in the step table; pages behind a window are absent
  int block = 0;     // its own in each state of a fixed size
  int drafts = 0;    // its last rows, which the next step may take back by starting at an earlier position
  int earlier = 0;   // in `AttentionMode::kVerify`, the rows before this one that share its pages
};

enum class AttentionMode : uint8_t {
  kDecode,   // every row is a sequence, padding included
  kVerify,   // the same, but a row may go on from the rows before it, as a draft does
  kTokens,   // rows share pages and see each other in any way, and the last rows may belong to none
  kCausal,   // sequences have any number of rows, and the last rows may belong to none
  kOrdered,  // the same, and a token's sums have one order however its sequence is cut into steps
};

class AttentionPlan {
 public:
  /// With `splits`, long contexts are cut into pieces by their bytes, which costs a merge.
  AttentionPlan(const AttentionShape& shape, AttentionMode mode, int rows, bool splits, int cores,
                TableLayout& layout);

  /// How many more bytes the busiest core would read than the average one, if nothing were split.
  static int64_t imbalance_bytes(const AttentionShape& shape, std::span<const AttentionSequence> sequences,
                                 int cores);

  static bool is_worth_splitting(const AttentionShape& shape, std::span<const AttentionSequence> sequences,
                                 int cores, const Schedule& schedule);

  void write(std::span<const AttentionSequence> sequences, StepTable& table) const;

  const AttentionShape& shape() const { return shape_; }
  int rows() const { return rows_; }
  bool is_decode() const { return mode_ == AttentionMode::kDecode; }
  /// Whether attention's own tasks rotate the heads and append to the cache.
  bool is_fused() const;
  /// Whether padding rows have pieces too.
  bool fills_all_rows() const { return mode_ <= AttentionMode::kVerify; }
  /// Of the input of a fused task that verifies. One poll then brings a head of all those rows.
  int row_group() const;
  bool is_ordered() const { return mode_ == AttentionMode::kOrdered || shape_.in_order; }
  bool has_prompts() const { return mode_ >= AttentionMode::kCausal || is_ordered(); }
  bool splits() const { return splits_; }
  int shares() const { return shares_; }
  int partial_rows() const { return rows_ * shape_.kv_heads + shares_; }
  int merge_blocks() const { return lesser(rows_, kMostMergeBlocks); }
  Span merge_rows(int block) const { return Span{0, rows_}.part(block, merge_blocks()); }

  // Word offsets in the step table.
  int piece_list(int share) const { return piece_lists_ + share * kWordsOf<ListHead>; }
  int merge_list(int block, int kv_head) const {
    return merge_lists_ + (block * shape_.kv_heads + kv_head) * kWordsOf<ListHead>;
  }
  int row_place(int row) const { return row_places_ + row * kWordsOf<RowPlace>; }

 private:
  static constexpr int kMostMergeBlocks = 16;

  AttentionShape shape_;
  AttentionMode mode_;
  int rows_;
  bool splits_;
  int shares_;
  int piece_lists_, merge_lists_, row_places_;
};

}  // namespace vdcores
