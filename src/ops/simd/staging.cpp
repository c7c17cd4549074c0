#include "ops/simd/staging.h"

#include <cstring>

namespace vdcores::simd {
namespace {

using Floats = float __attribute__((vector_size(kUnitBytes)));
using Words = uint32_t __attribute__((vector_size(kUnitBytes)));
constexpr uint32_t kHighHalf = 0xFFFF0000U;

struct Unit {
  explicit Unit(const void* from) {
    Words pairs;
    std::memcpy(&pairs, from, sizeof pairs);
    even = reinterpret_cast<Floats>(pairs << 16);
    odd = reinterpret_cast<Floats>(pairs & kHighHalf);
  }

  Floats even, odd;
};
static_assert(sizeof(Unit) == sizeof(WidenedUnit));

// A NaN that comes of two bf16 has nothing in its low half, so it stays a NaN.
Floats rounded_to_bf16(Floats values) {
  const auto words = reinterpret_cast<Words>(values);
  return reinterpret_cast<Floats>((words + 0x7FFFU + (words >> 16 & 1U)) & kHighHalf);
}

/// Returns the sum of the row's squares, if there is a gain.
template <bool Widens>
float stage_row(const std::byte* from, int from_step, const bf16* gain, int units, std::byte* to) {
  Floats squares{};
  for (int index = 0; index < units; ++index) {
    Unit unit(from + index * from_step);
    if (gain != nullptr) {
      const Unit factor(gain + index * kUnitCols);
      squares += unit.even * unit.even + unit.odd * unit.odd;
      unit.even = rounded_to_bf16(unit.even * factor.even);
      unit.odd = rounded_to_bf16(unit.odd * factor.odd);
    }
    if constexpr (Widens) {
      std::memcpy(to + index * sizeof unit, &unit, sizeof unit);
    } else {
      const Words pairs = reinterpret_cast<Words>(unit.even) >> 16 | reinterpret_cast<Words>(unit.odd);
      std::memcpy(to + index * sizeof pairs, &pairs, sizeof pairs);
    }
  }
  return (squares[0] + squares[1]) + (squares[2] + squares[3]);
}

}  // namespace

Rows stage_rows(bool widens, const Tile<bf16>& x, Span units, Workspace& workspace, const bf16* gain,
                float* squares) {
  const int first_col = units.begin * kUnitCols;
  const auto start_of = [&](int row) { return reinterpret_cast<const std::byte*>(x.at(row, first_col)); };
  if (!widens && x.group_shift == 0 && gain == nullptr) return {start_of(0), x.rows, x.pitch, units.size};

  const int pitch = units.size * (widens ? int{sizeof(WidenedUnit)} : kUnitBytes);
  auto* staged = workspace.get<std::byte>(size_t{1} * x.rows * pitch);
  const auto stage = widens ? stage_row<true> : stage_row<false>;
  for (int row = 0; row < x.rows; ++row) {
    const float row_squares =
        stage(start_of(row), kUnitBytes << x.group_shift, gain != nullptr ? gain + first_col : nullptr,
              units.size, staged + row * pitch);
    if (gain != nullptr) squares[row] += row_squares;
  }
  return {staged, x.rows, pitch, units.size};
}

}  // namespace vdcores::simd
