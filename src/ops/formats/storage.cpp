#include "ops/formats/storage.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "base/require.h"
#include "ops/formats/formats.h"

namespace vdcores {
namespace {

using formats::kBlockCols;
using formats::kQuadCols;
using formats::kTileUnitBytes;
using formats::Tiling;

/// Where a row's parts lie, counted from the first tile.
template <class Format>
struct RowPlace {
  RowPlace(int row, int cols)
      : in_tile(row % kWeightGroup),
        blocks(ceil_div(cols, kBlockCols)),
        tile(row / kWeightGroup * FormatInfo::of(formats::kId<Format>).layout(kWeightGroup, cols).pitch()) {}

  int64_t block(int col) const { return tile + col / kBlockCols * Tiling<Format>::kBlockBytes; }
  /// Of those that `unpack` takes for the 32 columns from `col` on. It has that word of each of four lanes.
  int64_t unit(int col, int word) const {
    return block(col) + (col % kBlockCols / kQuadCols * Format::kWords + word) * kTileUnitBytes +
           in_tile * kUnitBytes;
  }
  int64_t scale(int col) const {
    const int index = col % kBlockCols / Format::kGroupCols * kWeightGroup + in_tile;
    return block(col) + Tiling<Format>::kCodeBytes + index * int{sizeof(typename Format::Scale)};
  }
  int64_t factor() const { return block(blocks * kBlockCols) + in_tile * kUnitBytes; }

  int in_tile, blocks;
  int64_t tile;
};

template <class Format>
void pack_codes(const QuantizedRows& source, int from, int cols, std::byte* tiles, int to) {
  const RowPlace<Format> place(to, cols);
  const uint8_t* row = &source.codes[size_t{1} * from * cols];
  const size_t first_group = size_t{1} * from * FormatInfo::of(formats::kId<Format>).groups_in(cols);
  for (int col = 0; col < place.blocks * kBlockCols; col += kQuadCols) {
    std::array<uint8_t, kQuadCols> codes{};
    if (col < cols) std::copy_n(row + col, lesser(kQuadCols, cols - col), codes.begin());
    // Not every `Scale` can be zero.
    if constexpr (Tiling<Format>::kHasGroups && !Format::kHasZero)
      for (int at = 0; at < lesser(kQuadCols, cols - col); at += Format::kGroupCols)
        if (source.factors[first_group + (col + at) / Format::kGroupCols] == 0)
          std::fill_n(&codes[at], lesser(Format::kGroupCols, kQuadCols), 0);
    for (int lane = 0; lane < 4; ++lane) {
      uint32_t pairs[4], words[Format::kWords];
      for (int i = 0; i < 4; ++i)
        pairs[i] = Format::pattern(codes[8 * i + 2 * lane]) | Format::pattern(codes[8 * i + 2 * lane + 1])
                                                                  << 16;
      Format::pack(pairs, words);
      for (int word = 0; word < Format::kWords; ++word)
        std::memcpy(tiles + place.unit(col, word) + lane * sizeof(uint32_t), &words[word], sizeof(uint32_t));
    }
  }
  if constexpr (Format::kHasRowFactor)
    std::memcpy(tiles + place.factor(), &source.row_factors[from], sizeof(float));
  if constexpr (Tiling<Format>::kHasGroups) {
    for (int col = 0; col < place.blocks * kBlockCols; col += Format::kGroupCols) {
      const size_t index = first_group + col / Format::kGroupCols;
      const float factor = col < cols ? source.factors[index] : 0;
      const auto scale = Format::Scale::of(factor, Format::kHasZero && col < cols ? source.zeros[index] : 0);
      std::memcpy(tiles + place.scale(col), &scale, sizeof scale);
    }
  }
}

template <class Format>
std::vector<float> values_of(const std::byte* tiles, int row, int cols) {
  const RowPlace<Format> place(row, cols);
  const auto read = [&]<class T>(int64_t offset, T value) {
    std::memcpy(&value, tiles + offset, sizeof value);
    return value;
  };
  std::vector<float> values(cols);
  for (int col = 0; col < cols; ++col) {
    uint32_t words[Format::kWords] = {}, pairs[4];
    for (int word = 0; word < Format::kWords; ++word)
      if (!Tiling<Format>::kIsPlain || word == col % kQuadCols / 8)  // its rows may end within a quad
        words[word] = read(place.unit(col, word) + col % 8 / 2 * 4, uint32_t{});
    Format::unpack(words, pairs);
    const Pair pair = unpack_pair(pairs[col % kQuadCols / 8]);
    double value = std::ldexp(double{col % 2 == 0 ? pair.first : pair.second}, Format::kShift);
    if constexpr (Tiling<Format>::kHasGroups) {
      const auto scale = read(place.scale(col), typename Format::Scale{});
      if constexpr (Format::kHasZero) value -= scale.zero();
      value *= scale.factor();
    }
    values[col] = static_cast<float>(Format::kHasRowFactor ? value * read(place.factor(), float{}) : value);
  }
  return values;
}

}  // namespace

FormatInfo FormatInfo::of(WeightFormat format) {
  return formats::with_format(format, []<class Format>() {
    return FormatInfo{Format::kName,
                      Format::kWords,
                      Format::kGroupCols,
                      Format::kHasRowFactor,
                      Format::kHasZero,
                      Tiling<Format>::kBlockBytes,
                      Tiling<Format>::kStoredRows};
  });
}

int FormatInfo::stored_cols(int cols) const {
  return static_cast<int>(int64_t{cols} * block_bytes / (kBlockCols * stored_rows * int{sizeof(bf16)}));
}

Span FormatInfo::stored(Span rows) const {
  const int rows_in_one = kWeightGroup / stored_rows;
  return {rows.begin / rows_in_one, ceil_div(rows.size, rows_in_one)};
}

Layout FormatInfo::layout(int rows, int cols) const {
  const int factor_cols = has_row_factor ? kTileUnitBytes / (stored_rows * int{sizeof(bf16)}) : 0;
  return {DType::kBf16, stored({0, rows}).size, padded_cols(cols) + factor_cols, stored_rows};
}

void pack_row(WeightFormat format, const QuantizedRows& source, int from, int cols, std::byte* tiles,
              int to) {
  formats::with_format(format, [&]<class Format>() {
    if constexpr (requires { Format::pattern(0); }) {
      pack_codes<Format>(source, from, cols, tiles, to);
    } else {
      refuse("no checkpoint has codes in {}", Format::kName);
    }
  });
}

std::vector<float> values_of_row(WeightFormat format, const std::byte* tiles, int row, int cols) {
  return formats::with_format(format, [&]<class Format>() { return values_of<Format>(tiles, row, cols); });
}

}  // namespace vdcores
