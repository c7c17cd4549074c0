#pragma once

#include <compare>
#include <optional>

#include "checkpoint/quantized/stored_table.h"

namespace vdcores {

enum class Code : uint8_t { kE4m3, kInt4, kE2m1 };

/// The weights that share a scale.
struct Block {
  static constexpr int64_t kAll = int64_t{1} << 40;
  int64_t rows = 1, cols = kAll;

  auto operator<=>(const Block&) const = default;
};

/// The one that holds such weights exactly, if any does.
std::optional<WeightFormat> format_for(Code code, Block block);

/// A weight is what its code stands for, less the zero point of its block, times its scale and `factor`.
struct QuantizedParts {
  Code code;
  StoredTable codes, scales;
  /// Those that the configuration allows. The shape of the scales picks one.
  std::vector<Block> blocks;
  std::optional<StoredTable> zeros;  // without them, integers are centred on 8
  float factor = 1;
};

/// One weight of a quantized checkpoint, in whichever scheme.
class QuantizedMatrix {
 public:
  /// Throws `InputError` if the parts' shapes disagree.
  explicit QuantizedMatrix(QuantizedParts parts);

  WeightFormat format() const { return format_; }
  /// Throws `InputError` for another shape.
  void check(int64_t rows, int64_t cols) const;
  /// Throws `InputError` unless this table, with the group of each column, has the groups in order.
  void check_groups(const StoredTable& groups) const;

  void read_codes(int64_t first_row, int64_t count, QuantizedRows& out) const;
  void read_rows(int64_t first_row, int64_t count, bf16* out) const;

 private:
  QuantizedParts parts_;
  Block block_;
  WeightFormat format_;
};

}  // namespace vdcores
