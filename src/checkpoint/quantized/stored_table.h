#pragma once

#include <initializer_list>
#include <span>

#include "checkpoint/checkpoint.h"
#include "checkpoint/safetensors.h"

namespace vdcores {

float e4m3_value(uint8_t code);

using DTypes = std::initializer_list<std::string_view>;

/// How a table lies in its tensor. Its rows are a product's outputs, whichever way the file has them.
struct Arrangement {
  /// Which neighbours share an element. The first is in the lowest nibble.
  enum class Nibbles : uint8_t { kNone, kOfRow, kOfColumn, kOfColumnEvenFirst };

  Nibbles nibbles = Nibbles::kNone;
  bool is_transposed = false;
  int row_extents = 1;  // how many of the last extents make up a stored row
  uint32_t bias = 0;    // is added to each element before it is taken apart
};

/// The codes, scales or zero points of one weight. A vector is one column.
class StoredTable {
 public:
  /// Throws `InputError` unless the tensor is there, with one of these types.
  StoredTable(const Checkpoint& files, const std::string& name, DTypes dtypes, Arrangement arrangement = {});

  const std::string& name() const { return name_; }
  int64_t rows() const { return lines_ * rows_in_line(); }
  int64_t cols() const;

  /// Rows of bytes or nibbles, each as a byte.
  void read_codes(int64_t first, int64_t count, std::vector<uint8_t>& out) const;
  /// Rows of numbers. A plain byte is the exponent of a power of two.
  std::vector<float> read_numbers(int64_t first, int64_t count) const;

  /// Throws "FILE: tensor NAME OBJECTION".
  [[noreturn]] void reject(std::string_view objection) const;
  [[noreturn]] void reject_shape(std::string_view objection) const;

 private:
  int rows_in_line() const { return arrangement_.nibbles >= Arrangement::Nibbles::kOfColumn ? 8 : 1; }
  /// Calls `visit(line, bytes)`. A line has the elements of one row, or of eight that share them.
  template <class Visit>
  void each_line(int64_t first, int64_t count, Visit visit) const;

  std::string name_;
  const SafetensorsFile* file_;
  const StoredTensor* tensor_;
  Arrangement arrangement_;
  int64_t lines_ = 1, line_elements_ = 1;
};

}  // namespace vdcores
