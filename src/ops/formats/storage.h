// A format's sizes, for code that learns the format at run time.
#pragma once

#include <span>
#include <vector>

#include "ops/formats/format.h"

namespace vdcores {

/// Rows of a checkpoint that is quantized already, taken apart. A weight is what its code stands for, less
/// the zero point of its group, times the factor of its group, times that of its row.
struct QuantizedRows {
  std::vector<uint8_t> codes;      // [row][column]: e4m3, e2m1, or an integer from 0 to 15
  std::vector<float> factors;      // [row][group], for a format that has groups
  std::vector<uint8_t> zeros;      // [row][group], up to 16, for one that has zero points
  std::vector<float> row_factors;  // for one that has those
};

struct FormatInfo {
  const char* name;
  int words;  // for eight weights
  int group_cols;
  bool has_row_factor, has_zero;
  int block_bytes;
  int stored_rows;  // of a tile; see `formats::Tiling`

  static FormatInfo of(WeightFormat format);

  bool is_plain() const { return words == 4; }
  int groups_in(int cols) const { return group_cols > 0 ? ceil_div(cols, group_cols) : 0; }

  /// The tensor that holds a weight of this size.
  Layout layout(int rows, int cols) const;
  /// The tensor's rows for these of the weight, which begin with a tile.
  Span stored(Span rows) const;
  /// The tensor's columns for so many of the weight: whole blocks, or without groups any multiple of 32.
  int stored_cols(int cols) const;
  /// Those for all of a row's codes and scales. Its factor follows.
  int padded_cols(int cols) const {
    return is_plain() ? cols : stored_cols(round_up(cols, formats::kBlockCols));
  }
};

/// Writes row `from` of `source` as row `to` of the weight whose tiles begin at `tiles`.
void pack_row(WeightFormat format, const QuantizedRows& source, int from, int cols, std::byte* tiles, int to);

/// The weights of a row, by the format's definition.
std::vector<float> values_of_row(WeightFormat format, const std::byte* tiles, int row, int cols);

}  // namespace vdcores
