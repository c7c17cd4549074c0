#include "api/group_rounding.h"

#include <algorithm>
#include <cmath>

#include "base/require.h"
#include "ops/formats/formats.h"

namespace vdcores::graph {
namespace {

using formats::Fp8;
using formats::kId;

constexpr float kLargestInt4 = 15, kLargestE2m1 = 6;

/// A GPU takes a subnormal for zero, and the CPU must agree.
float flushed(float factor) { return std::isnormal(factor) ? factor : 0; }

float quotient(float value, float factor) { return factor == 0 ? 0 : value / factor; }

float peak_of(std::span<const float> values) {
  const auto [least, most] = std::ranges::minmax(values);
  return std::max(-least, most);
}

void add_int4_group(std::span<const float> values, QuantizedRows& out) {
  const auto [least, most] = std::ranges::minmax(values);
  const float below = std::min(least, 0.F), above = std::max(most, 0.F);
  const float factor = flushed(above / kLargestInt4 - below / kLargestInt4);
  const float zero = std::rint(quotient(-below, factor));
  out.factors.push_back(factor);
  out.zeros.push_back(static_cast<uint8_t>(zero));
  for (const float value : values)
    out.codes.push_back(
        static_cast<uint8_t>(std::clamp(std::rint(quotient(value, factor)) + zero, 0.F, kLargestInt4)));
}

void add_e4m3_group(std::span<const float> values, QuantizedRows& out) {
  const float factor = out.factors.emplace_back(flushed(peak_of(values) / Fp8::kLargest));
  for (const float value : values) {
    const uint32_t pattern = Fp8::nearest(quotient(value, factor));
    out.codes.push_back(static_cast<uint8_t>((pattern >> 8 & 0x80) | (pattern >> 4 & 0x7F)));
  }
}

/// The sizes are 0 to 2 in halves, and then 3, 4 and 6.
uint8_t nearest_e2m1(float value) {
  const float size = std::min(std::abs(value), kLargestE2m1);
  const float code = std::rint(std::min({2 * size, size + 2, size / 2 + 4}));
  return static_cast<uint8_t>(code + (value < 0 ? 8.F : 0.F));
}

void add_e2m1_group(std::span<const float> values, float factor, float row_factor, QuantizedRows& out) {
  out.factors.push_back(factor);
  for (const float value : values) out.codes.push_back(nearest_e2m1(quotient(value, factor * row_factor)));
}

/// The least under which no value is clipped.
float power_of_two_for(float peak) { return flushed(std::exp2(std::ceil(std::log2(peak / kLargestE2m1)))); }

float nearest_e4m3(float value) { return formats::value_of<Fp8>(Fp8::nearest(value) << 16); }

}  // namespace

QuantizedRows round_by_groups(WeightFormat format, std::span<const bf16> values, int cols) {
  const FormatInfo info = FormatInfo::of(format);
  QuantizedRows out;
  for (; !values.empty(); values = values.subspan(cols)) {
    const std::vector<float> row(values.begin(), values.begin() + cols);
    if (info.has_row_factor) out.row_factors.push_back(flushed(peak_of(row) / kLargestE2m1 / Fp8::kLargest));
    for (int col = 0; col < cols; col += info.group_cols) {
      const std::span group = std::span(row).subspan(col, std::min(info.group_cols, cols - col));
      if (format == kId<formats::MxFp4>) {
        add_e2m1_group(group, power_of_two_for(peak_of(group)), 1, out);
      } else if (format == kId<formats::NvFp4>) {
        const float of_row = out.row_factors.back();
        add_e2m1_group(group, nearest_e4m3(quotient(peak_of(group) / kLargestE2m1, of_row)), of_row, out);
      } else if (format == kId<formats::Fp8Blocks>) {
        add_e4m3_group(group, out);
      } else if (format == kId<formats::Int4<128>> || format == kId<formats::Int4<32>>) {
        add_int4_group(group, out);
      } else {
        refuse("weights cannot be rounded to {}", info.name);
      }
    }
  }
  return out;
}

}  // namespace vdcores::graph
