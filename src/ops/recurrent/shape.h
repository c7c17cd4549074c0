// The sizes of a gated delta rule, and what its handler is told for each step.
#pragma once

#include "base/math.h"
#include "isa/terms.h"

namespace vdcores::delta {

/// The largest key or value of a head. Smaller ones are padded with zeros.
constexpr int kDim = 128;
/// The longest convolution. Shorter ones get leading taps of zero.
constexpr int kTaps = 4;
/// A task takes a sequence's rows in tiles of up to one MMA's depth.
constexpr int kTileRows = 16;
constexpr int kMostDrafts = kTileRows - 1;
/// The key columns of a matrix that fill one chunk of the bulk ring.
constexpr int kChunkKeys = 32;
constexpr int kChunkFloats = kChunkKeys * kDim;

/// The inputs of a head, in the order in which they arrive. The first three pass through the convolution.
enum Part : uint8_t { kQuery, kKey, kValue, kGate };
constexpr int kConvolved = kGate;

struct Gates {
  float log_decay;
  float beta;
};

/// A row as it came from the products.
struct alignas(16) LoggedRow {
  bf16 parts[kConvolved][kDim];
  Gates gates;
};

/// Follows a head's matrix in a block, and is followed by a ring of `LoggedRow`s, by position. They are the
/// rows before `settled` that the convolution still needs, and those after it that may yet be taken back.
struct alignas(16) LogHead {
  float settled;  // how many positions the matrix has taken in
};

template <class T>
constexpr int kFloatsOf = sizeof(T) / sizeof(float);

struct Shape {
  int16_t key_heads = 0;
  int16_t value_heads = 0;
  int16_t key_dim = 0;
  int16_t value_dim = 0;
  int16_t taps = 0;
  int16_t most_drafts = 0;

  VD_SHARED int dim_of(int part) const { return part < kValue ? key_dim : value_dim; }
  /// Where a value head's part begins in a row of all queries, keys, values and gates.
  VD_SHARED int col_of(int part, int head) const {
    const int keys = key_heads * key_dim;
    return part < kValue ? part * keys + head / (value_heads / key_heads) * key_dim
                         : 2 * keys + ((part - kValue) * value_heads + head) * value_dim;
  }
  VD_SHARED int convolved_cols() const { return col_of(kGate, 0); }
  /// A load has one width. So it takes in the columns after a narrow key, or those before a narrow value.
  VD_SHARED int loaded_cols() const { return greater(key_dim, value_dim); }
  VD_SHARED int skipped_cols(int part) const { return part < kValue ? 0 : loaded_cols() - value_dim; }

  VD_SHARED int matrix_chunks() const { return ceil_div<int>(key_dim, kChunkKeys); }
  VD_SHARED int matrix_floats() const { return matrix_chunks() * kChunkFloats; }
  VD_SHARED int logged_rows() const { return kTaps - 1 + (most_drafts > 0 ? most_drafts + 1 : 0); }
  /// Of one value head in a block. Each keeps its own copy of the key head's rows, so no task waits for
  /// another to have read them.
  VD_SHARED int head_floats() const {
    return matrix_floats() + kFloatsOf<LogHead> + logged_rows() * kFloatsOf<LoggedRow>;
  }
  VD_SHARED int block_floats() const { return value_heads * head_floats(); }

#if VD_HOST
  auto operator<=>(const Shape&) const = default;
#endif
};
static_assert(kFloatsOf<LogHead> + (kTaps + kMostDrafts) * kFloatsOf<LoggedRow> <= kChunkFloats);

/// One sequence's rows in a step, or the padding.
struct Piece {
  Run block;  // of none for padding
  int32_t first_row;
  int32_t rows;
  int32_t settled_rows;  // the others leave the matrix in the block as it is, and only enter the log
  int32_t position;

  /// Of the tile that begins at `row`. Rows below 0 are in the log.
  VD_SHARED int tile_end(int row, int tile_rows) const {
    return lesser(row + tile_rows, row < 0 ? 0 : row < settled_rows ? settled_rows : rows);
  }
  /// A tile is loaded with the rows before it that its convolution needs.
  VD_SHARED static int first_loaded(int row) { return greater(0, row - (kTaps - 1)); }
};

struct Args {
  Shape shape;
  int16_t head;
  int16_t tile_rows;
  bool gates_are_transposed;  // to two rows of this head; else a row has b and then a of all heads
  float eps;
};

/// A row of a tile in scratch. Its query and key keep their lengths, so the norms cost no second rounding.
struct alignas(16) StagedRow {
  bf16 parts[kConvolved][kDim];
  float out[kDim];
  float factors[2];  // which norm the query and the key
  Gates gates;
};
static_assert(sizeof(StagedRow) / 16 % 2 == 1, "eight rows must spread over all banks of shared memory");

struct alignas(16) StagedTaps {
  bf16 of[kConvolved][kTaps][kDim];
};

}  // namespace vdcores::delta
