// The sizes of a gated delta rule, and what its handler is told for each step.
#pragma once

#include "base/math.h"
#include "isa/terms.h"

namespace vdcores::delta {

/// The largest key or value of a head. Smaller ones are padded with zeros.
constexpr int kDim = 128;
/// The longest convolution. Shorter ones get leading taps of zero.
constexpr int kTaps = 4;
/// The rows before a token that its convolution reads.
constexpr int kEarlierRows = kTaps - 1;
/// Rows that go through a matrix one at a time are convolved in batches of up to this many.
constexpr int kBatchRows = 8;
/// A long piece goes through it in tiles, of one MMA's depth.
constexpr int kTileRows = 16;
constexpr int kMostDrafts = 15;
/// The key columns of a matrix that fill one chunk of the bulk ring.
constexpr int kChunkKeys = 32;
constexpr int kChunkFloats = kChunkKeys * kDim;

/// The inputs of a head, in the order in which they arrive. The first three pass through the convolution.
enum Part : uint8_t { kQuery, kKey, kValue, kGate };
constexpr int kConvolved = kGate, kParts = kGate + 1;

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
  VD_SHARED int logged_rows() const { return kEarlierRows + (most_drafts > 0 ? most_drafts + 1 : 0); }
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
  Run tiles;  // if it is long: the `PreparedTile`s of all but its first `kEarlierRows`
  int32_t first_row;
  int32_t rows;
  int32_t settled_rows;  // the others leave the matrix in the block as it is, and only enter the log
  int32_t position;

  // The rows that go one at a time. Those below 0 are in the log.
  VD_SHARED int batch_end(int row, int batch_rows) const {
    const int end = tiles.count > 0 && row == 0 ? kEarlierRows : row < settled_rows ? settled_rows : rows;
    return lesser(row + batch_rows, row < 0 ? 0 : end);
  }
  VD_SHARED int row_after(int end) const {
    return tiles.count > 0 && end == kEarlierRows ? rows - kEarlierRows : end;
  }
  /// Whether a batch is the end of the last tile, which is loaded again for the log.
  VD_SHARED bool is_only_logged(int row) const { return tiles.count > 0 && row > 0; }
  /// A batch is loaded with the rows before it that its convolution needs.
  VD_SHARED static int first_loaded(int row) { return greater(0, row - kEarlierRows); }
};

/// Up to `kTileRows` rows of a long piece.
struct TileRecord {
  int32_t first_row, rows;
  int32_t place;  // its row among the prepared tiles
};

struct Args {
  Shape shape;
  int16_t head;
  int16_t batch_rows;
  bool gates_are_transposed;  // to two rows of this head; else a row has b and then a of all heads
  float eps;
};

/// A row of a batch in scratch. Its query and key keep their lengths, so the norms cost no second rounding.
struct alignas(16) StagedRow {
  bf16 parts[kConvolved][kDim];
  float out[kDim];
  Gates gates;
};

/// One part of a tile. Each row has its units in another order, so that eight spread over all banks.
struct alignas(16) TilePart {
  bf16 elements[kTileRows * kDim];

  VD_SHARED static int index_of(int row, int col) { return row * kDim + (col ^ row % 8 * 8); }
  VD_SHARED const bf16* at(int row, int col) const { return elements + index_of(row, col); }
};

/// All that can be known of a head's tile without its matrix; `GpuTiles` has the formulas. Missing rows
/// change nothing. The output gate has its SiLU and the norm's gain.
struct alignas(128) PreparedTile {
  TilePart parts[kParts];
  bf16 changes[kTileRows][kTileRows], scores[kTileRows][kTileRows];
  float key_factors[kTileRows], query_factors[kTileRows], fades[kTileRows];
  float decay;
  Gates gates[kTileRows];  // the CPU has only these, and the parts

  // In bytes, since NVRTC has no `offsetof`.
  static constexpr int kChangesAt = sizeof parts, kScoresAt = kChangesAt + sizeof changes,
                       kKeyFactorsAt = kScoresAt + sizeof scores,
                       kQueryFactorsAt = kKeyFactorsAt + sizeof key_factors,
                       kFadesAt = kQueryFactorsAt + sizeof query_factors, kDecayAt = kFadesAt + sizeof fades,
                       kGatesAt = kDecayAt + sizeof decay;
};
constexpr int kPreparedCols = sizeof(PreparedTile) / sizeof(bf16);

/// What norms a query or a key with this sum of squares.
VD_SHARED float length_factor(float squares, int part, const Shape& shape) {
  constexpr float kEps = 1e-6F;
  return inverse_sqrt((squares + kEps) * static_cast<float>(part == kQuery ? shape.key_dim : 1));
}

}  // namespace vdcores::delta
