// What attention's handlers are told: once in their arguments, and for each step in its table.
#pragma once

#include "base/math.h"
#include "isa/terms.h"

namespace vdcores {

/// Positions in a KV page. A layer's cache has a row for each, in groups of one page, and columns for each KV
/// head. In bf16 a page is folded: each half of those columns has eight of the positions, with their keys in
/// the upper rows and their values in the lower. All eights of a block of pages are then evenly spaced, so
/// that one product of a warpgroup can take them.
constexpr int kPageRows = 16, kHalfPageRows = kPageRows / 2;

/// Heads are multiples of 16 up to this, or large.
constexpr int kLargestSmallHead = 128;
VD_SHARED constexpr bool is_large_head(int dim) { return dim == 256 || dim == 512; }
/// A tile is 16 query heads, over all its tokens. A small one takes one warp, and a large one several.
VD_SHARED constexpr int tiles_in_piece(int dim) { return 8 / greater(1, dim / kLargestSmallHead); }
/// A KV head's part of such a page would fill two slots, so its halves come apart.
VD_SHARED constexpr bool halves_pages(int dim, bool fp8) { return dim == 512 && !fp8; }

/// The most query heads of one KV head.
constexpr int kLargestGroup = 16;

/// The most rows of one sequence in a step that verifies drafts.
constexpr int kMostFreshRows = 16;

/// The variant of a handler that takes its head size and group from its arguments.
constexpr int kAnyHeads = 0;

/// Left to itself, a GPU's compiler may fuse either product of `a * b + c * d`, and not the same in each
/// handler.
VD_SHARED float multiply_add(float a, float b, float c) {
#ifdef __CUDA_ARCH__
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

struct CachePlace {
  int row, col;
};

struct AttentionArgs {
  int group;  // query heads of one KV head
  int dim;
  int window;  // positions that a token sees, its own included
  float score_scale;
  float rope_scale;
  float eps;      // of the heads' norms
  bool split;     // results are partial, and a merge follows
  bool in_order;  // a token gets the bits that it would in a prompt
  bool fp8;       // of the cache; see fp8_cache.h
  // Plain heads have none of these.
  bool gated;  // a result is multiplied by the sigmoid of its gate
  bool key_is_value;
  bool borrows_cache;  // another operator has appended to it, so there are only queries
  bool norms_values;

  /// The same, but so that the compiler knows what a variant fixes.
  template <int Dim, bool Fp8>
  VD_SHARED AttentionArgs in_variant() const {
    AttentionArgs known = *this;
    known.fp8 = Fp8;
    if constexpr (Dim != kAnyHeads) known.dim = Dim, known.gated &= is_large_head(Dim);
    return known;
  }

  /// Of a KV head in the cache.
  VD_SHARED int cached_cols() const { return fp8 ? dim : 2 * dim; }
  /// Where column `col` of a key and then its value goes, for the position that has `row`.
  VD_SHARED CachePlace place_in_cache(int row, int col) const {
    if (fp8) return {row, col};
    const bool is_value = col >= dim;
    return {(row & ~kHalfPageRows) + (is_value ? kHalfPageRows : 0),
            col - (is_value ? dim : 0) + ((row & kHalfPageRows) != 0 ? dim : 0)};
  }
  /// A KV head's slice of the input is its query heads, each with its gate behind it, its key and its value.
  VD_SHARED int query_pitch() const { return gated ? 2 * dim : dim; }
  VD_SHARED int slice_cols() const {
    return group * query_pitch() + (borrows_cache ? 0 : key_is_value ? dim : 2 * dim);
  }
  /// Of a KV head's rotated queries and then their gates.
  VD_SHARED int prepared_cols() const { return (gated ? 2 : 1) * group * head_pitch(); }
  /// Rotated heads lie this far apart, which spreads eight of them over all banks of shared memory.
  VD_SHARED int head_pitch() const { return dim + 8; }
  /// Likewise, between the keys of `Fresh` tokens.
  VD_SHARED int fresh_pitch() const { return 2 * dim + 8; }
  /// In a partial result, a head is followed by the log of the sum of its weights.
  VD_SHARED int partial_pitch() const { return dim + 4; }
  /// Between heads in what a piece writes.
  VD_SHARED int result_pitch() const { return split ? partial_pitch() : dim; }
  /// Tokens whose query heads share the 16 rows of one MMA.
  VD_SHARED int tile_tokens() const { return 16 / group; }
};

/// Some query tokens of one sequence and KV head, against a range of its positions.
struct Piece {
  Run pages;
  Run queries;
  int32_t position;  // of the first query
  int32_t begin;     // the first position of the first page
  int32_t end;
  int32_t out_row;  // of the first query
  int32_t out_col;
  int32_t cache_row;  // to which the piece appends its one token, or -1
  int32_t is_prompt;  // each query goes through all positions in one warp, instead of sharing them out
  // Where drafts are verified, `queries` counts groups of rows.
  int16_t skipped;  // rows of the first group that are another sequence's
  int16_t earlier;  // rows after those that precede the query in its sequence, and are not in the pages yet
};

/// The keys and values, in the form that the cache has, of the tokens up to a piece's own that its pages
/// lack.
struct Fresh {
  const bf16* first = nullptr;
  int count = 0;
};

/// The partial results of one row and KV head.
struct Merge {
  Run partials;
  int32_t row;  // within the task's rows
};

/// Where a row's key and value go.
struct RowPlace {
  int32_t position;
  int32_t cache_row;  // -1 for padding
};

}  // namespace vdcores
