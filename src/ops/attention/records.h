// What attention's handlers are told: once in their arguments, and for each step in its table.
#pragma once

#include "base/portable.h"
#include "isa/terms.h"

namespace vdcores {

/// Positions in a KV page. A layer's cache has a row for each, in groups of one page, and for each KV
/// head the columns of its key and then of its value.
constexpr int kPageRows = 16;

constexpr int kLargestHead = 128;
/// The most query heads of one KV head.
constexpr int kLargestGroup = 16;

/// The variant of a handler that takes its head size and group from its arguments.
constexpr int kAnyHeads = 0;

struct AttentionArgs {
  int group;  // query heads of one KV head
  int dim;
  int window;  // positions that a token sees, its own included
  float score_scale;
  float rope_scale;
  float eps;   // of the Q and K norms
  bool split;  // results are partial, and a merge follows
  bool fp8;    // of the cache; see fp8_cache.h

  /// The same, but so that the compiler knows the head size of a variant.
  template <int Dim>
  VD_SHARED AttentionArgs with_dim() const {
    AttentionArgs known = *this;
    if constexpr (Dim != kAnyHeads) known.dim = Dim;
    return known;
  }

  /// Of a KV head in the cache.
  VD_SHARED int cached_cols() const { return fp8 ? dim : 2 * dim; }
  /// Rotated heads lie this far apart, which spreads eight of them over all banks of shared memory.
  VD_SHARED int head_pitch() const { return dim + 8; }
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
