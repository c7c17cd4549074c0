#include "checkpoint/quantized/quantized_matrix.h"

#include <fmt/format.h>

#include <algorithm>

#include "ops/formats/formats.h"

namespace vdcores {
namespace {

using formats::kId;

constexpr uint8_t kMiddleCode = 8;

float value_of(Code code, uint8_t bits) {
  constexpr float kE2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  if (code == Code::kE2m1) return bits < 8 ? kE2m1[bits] : -kE2m1[bits - 8];
  return code == Code::kE4m3 ? e4m3_value(bits) : static_cast<float>(bits);
}

Block block_of(const QuantizedParts& parts) {
  const int64_t rows = parts.codes.rows(), cols = parts.codes.cols();
  const auto within = [&](Block block) {
    return Block{std::min(block.rows, rows), std::min(block.cols, cols)};
  };
  std::optional<Block> found;
  for (const Block block : parts.blocks) {
    if (ceil_div(rows, block.rows) != parts.scales.rows() ||
        ceil_div(cols, block.cols) != parts.scales.cols())
      continue;
    if (found && within(*found) != within(block))
      parts.scales.reject_shape("that fits two of the group sizes in the configuration");
    found = found.value_or(block);
  }
  if (!found)
    parts.scales.reject_shape(
        fmt::format("that fits no group size in the configuration, for a weight of {} x {}", rows, cols));
  return *found;
}

WeightFormat format_of(const QuantizedParts& parts, Block block) {
  const std::optional<WeightFormat> format = format_for(parts.code, block);
  if (!format) parts.scales.reject_shape("no format has such groups");
  return *format;
}

bool has_nan(const std::vector<uint8_t>& e4m3) {
  uint8_t largest = 0;
  for (const uint8_t code : e4m3) largest = std::max<uint8_t>(largest, code & 0x7F);
  return largest == 0x7F;
}

}  // namespace

std::optional<WeightFormat> format_for(Code code, Block block) {
  if (code == Code::kE4m3 && block.cols == Block::kAll) return kId<formats::Fp8>;
  if (code == Code::kE4m3 && block.cols % 128 == 0) return kId<formats::Fp8Blocks>;
  if (code == Code::kInt4 && block.cols % 128 == 0) return kId<formats::Int4<128>>;
  if (code == Code::kInt4 && block.cols % 32 == 0) return kId<formats::Int4<32>>;
  if (code == Code::kE2m1 && block.cols == 32) return kId<formats::MxFp4>;
  if (code == Code::kE2m1 && block.cols == 16) return kId<formats::NvFp4>;
  return {};
}

QuantizedMatrix::QuantizedMatrix(QuantizedParts parts)
    : parts_(std::move(parts)), block_(block_of(parts_)), format_(format_of(parts_, block_)) {
  const std::optional<StoredTable>& zeros = parts_.zeros;
  const int64_t rows = parts_.scales.rows();
  if (zeros && (zeros->cols() != parts_.scales.cols() ||
                (zeros->rows() != rows && zeros->rows() != round_up(rows, int64_t{8}))))
    zeros->reject_shape("it must have a zero point for each scale");
}

void QuantizedMatrix::check(int64_t rows, int64_t cols) const {
  const StoredTable& codes = parts_.codes;
  if (codes.rows() != rows || codes.cols() != cols)
    codes.reject(fmt::format("holds a weight of {} x {}, but the model needs {} x {}", codes.rows(),
                             codes.cols(), rows, cols));
}

void QuantizedMatrix::check_groups(const StoredTable& groups) const {
  if (groups.rows() != parts_.codes.cols() || groups.cols() != 1)
    groups.reject_shape("it must have an entry for each input");
  for (int64_t col = 0; const float group : groups.read_numbers(0, groups.rows()))
    if (static_cast<int64_t>(group) != col++ / block_.cols)
      groups.reject(
          "shuffles the columns among the groups (desc_act, or actorder \"group\"), which is not supported");
}

void QuantizedMatrix::read_codes(int64_t first_row, int64_t count, QuantizedRows& out) const {
  parts_.codes.read_codes(first_row, count, out.codes);
  if (parts_.code == Code::kE4m3 && has_nan(out.codes)) parts_.codes.reject("holds a NaN");

  const int64_t first_block = first_row / block_.rows;
  const int64_t blocks = ceil_div(first_row + count, block_.rows) - first_block;
  const std::vector<float> scales = parts_.scales.read_numbers(first_block, blocks);
  if (parts_.code == Code::kE2m1 && std::ranges::any_of(scales, [](float scale) { return scale < 0; }))
    parts_.scales.reject("holds a negative scale");
  std::vector<uint8_t> zeros(scales.size(), kMiddleCode);
  if (parts_.zeros) parts_.zeros->read_codes(first_block, blocks, zeros);
  if (parts_.zeros && std::ranges::any_of(zeros, [](uint8_t zero) { return zero > 15; }))
    parts_.zeros->reject("holds a zero point of more than four bits");

  // A block may span several of the format's groups.
  const FormatInfo info = FormatInfo::of(format_);
  const int64_t groups = info.groups_in(static_cast<int>(parts_.codes.cols()));
  std::vector<int64_t> block_of_group(groups);
  for (int64_t group = 0; group < groups; ++group)
    block_of_group[group] = group * info.group_cols / block_.cols;
  out.row_factors.assign(count, parts_.factor);
  out.factors.resize(count * groups);
  out.zeros.resize(count * groups);
  for (int64_t row = 0; row < count; ++row) {
    const int64_t first = ((first_row + row) / block_.rows - first_block) * parts_.scales.cols();
    if (groups == 0) out.row_factors[row] *= scales[first];
    for (int64_t group = 0; group < groups; ++group) {
      out.factors[row * groups + group] = scales[first + block_of_group[group]];
      out.zeros[row * groups + group] = zeros[first + block_of_group[group]];
    }
  }
}

void QuantizedMatrix::read_rows(int64_t first_row, int64_t count, bf16* out) const {
  QuantizedRows rows;
  read_codes(first_row, count, rows);
  const FormatInfo info = FormatInfo::of(format_);
  const int cols = static_cast<int>(parts_.codes.cols()), groups = info.groups_in(cols);
  for (int64_t row = 0; row < count; ++row)
    for (int col = 0; col < cols; ++col) {
      float value = value_of(parts_.code, rows.codes[row * cols + col]);
      if (groups > 0) {
        const int64_t group = row * groups + col / info.group_cols;
        value = (value - static_cast<float>(info.has_zero ? rows.zeros[group] : 0)) * rows.factors[group];
      }
      out[row * cols + col] = bf16(value * rows.row_factors[row]);
    }
}

}  // namespace vdcores
