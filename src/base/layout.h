// Where a matrix's elements lie. Rows come in groups, and a group interleaves its rows in units of
// 16 bytes: [row / group][unit][row % group][16 bytes]. A group of one is plain row-major. With
// eight or more, every 128 bytes are one tensor-core matrix. Either way, any columns of one group
// are contiguous, so loading them is a single bulk copy.
#pragma once

#include <bit>
#include <cstdint>

#include "base/dtype.h"

namespace vdcores {

constexpr int kUnitBytes = 16;

/// The offset of byte `column_byte` of `row`, in groups of `1 << group_shift` rows `pitch` apart.
template <class Index, class Offset>
VD_SHARED constexpr Offset byte_offset(Index row, Index column_byte, int group_shift, Offset pitch) {
  const Index row_in_group = row & ((1 << group_shift) - 1), in_unit = column_byte & (kUnitBytes - 1);
  return (row >> group_shift) * pitch +
         (((column_byte - in_unit) << group_shift) + row_in_group * kUnitBytes + in_unit);
}

#if VD_HOST
struct Layout {
  DType dtype = DType::kBf16;
  int rows = 0;
  int cols = 0;
  int group = 1;   // a power of two
  int stride = 0;  // bytes between the row groups of a user's tensor, in whole units; 0 if they touch

  int group_shift() const { return std::countr_zero(static_cast<unsigned>(group)); }
  int64_t pitch() const {
    return stride > 0 ? stride : int64_t{round_up(cols * size_of(dtype), kUnitBytes)} * group;
  }
  int64_t bytes() const { return ceil_div(rows, group) * pitch(); }
  int64_t offset(int row, int col) const {
    return byte_offset(row, col * size_of(dtype), group_shift(), pitch());
  }
  bool operator==(const Layout&) const = default;
};
#endif

/// Consecutive rows or columns.
struct Span {
  int begin = 0;
  int size = 0;

  int end() const { return begin + size; }
  bool contains(Span other) const { return begin <= other.begin && other.end() <= end(); }
  int overlap(Span other) const {
    return greater(0, lesser(end(), other.end()) - greater(begin, other.begin));
  }
  Span scaled(int factor) const { return {begin * factor, size * factor}; }
  Span clipped(int limit) const { return {begin, lesser(size, limit - begin)}; }
  /// Part `index` of `count` nearly equal parts.
  Span part(int index, int count) const {
    const auto edge = [&](int64_t i) { return static_cast<int>(size * i / count); };
    return {begin + edge(index), edge(index + 1) - edge(index)};
  }
#if VD_HOST
  auto operator<=>(const Span&) const = default;
#endif
};

struct Region {
  Span rows, cols;

  int64_t area() const { return int64_t{rows.size} * cols.size; }
  int64_t overlap(const Region& other) const {
    return int64_t{rows.overlap(other.rows)} * cols.overlap(other.cols);
  }
#if VD_HOST
  auto operator<=>(const Region&) const = default;
#endif
};

}  // namespace vdcores
