#include "checkpoint/quantized/stored_table.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/require.h"
#include "checkpoint/json_value.h"

namespace vdcores {
namespace {

using Nibbles = Arrangement::Nibbles;

template <class T>
T element(const std::byte* line, int64_t index) {
  T value;
  std::memcpy(&value, line + index * sizeof value, sizeof value);
  return value;
}

using NumberReader = float (*)(const std::byte*, int64_t);

NumberReader reader_of(std::string_view dtype) {
  using Line = const std::byte*;
  if (dtype == "F32") return element<float>;
  if (dtype == "BF16") return [](Line line, int64_t i) { return float{element<bf16>(line, i)}; };
  if (dtype == "F16") return [](Line line, int64_t i) { return half_to_float(element<uint16_t>(line, i)); };
  if (dtype == "F8_E4M3") return [](Line line, int64_t i) { return e4m3_value(element<uint8_t>(line, i)); };
  if (dtype == "I32")
    return [](Line line, int64_t i) { return static_cast<float>(element<int32_t>(line, i)); };
  return [](Line line, int64_t i) { return bit_cast<float>(uint32_t{element<uint8_t>(line, i)} << 23); };
}

template <class T>
void gather(const std::byte* from, int64_t step, int64_t count, std::byte* to) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * sizeof(T), from + i * step, sizeof(T));
}

}  // namespace

float e4m3_value(uint8_t code) {
  const uint32_t magnitude = code & 0x7FU;
  if (magnitude == 0x7F) return NAN;
  const float size = magnitude < 8 ? static_cast<float>(magnitude) * 0x1p-9F
                                   : bit_cast<float>((magnitude << 20) + (120U << 23));
  return code < 0x80 ? size : -size;
}

StoredTable::StoredTable(const Checkpoint& files, const std::string& name, DTypes dtypes,
                         Arrangement arrangement)
    : name_(name),
      file_(&files.file_of(name)),
      tensor_(&file_->tensors().at(name)),
      arrangement_(arrangement) {
  if (std::ranges::count(dtypes, tensor_->dtype) == 0)
    reject(fmt::format("has type {}, but only {} can be read", printable(tensor_->dtype),
                       fmt::join(dtypes.begin(), dtypes.end(), " or ")));
  if (tensor_->begin == tensor_->end) reject_shape("it must not be empty");
  const auto rank = std::ssize(tensor_->shape);
  for (int axis = 0; axis < rank; ++axis)
    (axis == 0 || axis < rank - arrangement.row_extents ? lines_ : line_elements_) *= tensor_->shape[axis];
  if (arrangement.is_transposed) std::swap(lines_, line_elements_);
}

int64_t StoredTable::cols() const {
  return line_elements_ * (arrangement_.nibbles == Nibbles::kOfRow ? 2 * tensor_->element_bytes() : 1);
}

template <class Visit>
void StoredTable::each_line(int64_t first, int64_t count, Visit visit) const {
  const int64_t size = tensor_->element_bytes(), line_bytes = line_elements_ * size;
  std::vector<std::byte> stored;
  if (arrangement_.is_transposed) {
    // Every stored row costs a call, so all lines come at once.
    stored.resize(count * line_bytes);
    file_->read(*tensor_, first * size, {count * size, lines_ * size}, stored);
    std::vector<std::byte> line(line_bytes);
    const auto gather_line = size == 4 ? gather<uint32_t> : size == 2 ? gather<uint16_t> : gather<uint8_t>;
    for (int64_t i = 0; i < count; ++i) {
      gather_line(&stored[i * size], count * size, line_elements_, line.data());
      visit(first + i, line.data());
    }
    return;
  }
  constexpr int64_t kCachedBytes = 128 << 10;
  const int64_t step = ceil_div(kCachedBytes, line_bytes);
  for (int64_t done = 0; done < count; done += step) {
    const int64_t lines = std::min(step, count - done);
    stored.resize(lines * line_bytes);
    file_->read(*tensor_, (first + done) * line_bytes, {}, stored);
    for (int64_t i = 0; i < lines; ++i) visit(first + done + i, &stored[i * line_bytes]);
  }
}

void StoredTable::read_codes(int64_t first, int64_t count, std::vector<uint8_t>& out) const {
  const int64_t width = cols(), height = rows_in_line(), first_line = first / height;
  const Nibbles nibbles = arrangement_.nibbles;
  const uint32_t bias = arrangement_.bias;
  out.resize(count * width);
  // By value, or the bytes that are written might alias these, and no loop would be vectorized.
  const auto take_apart = [=, rows = out.data()](int64_t line, const std::byte* bytes) {
    for (int64_t row = std::max(first, line * height); row < std::min(first + count, (line + 1) * height);
         ++row) {
      uint8_t* __restrict codes = rows + (row - first) * width;
      if (nibbles == Nibbles::kNone) {
        for (int64_t i = 0; i < width; ++i) codes[i] = element<uint8_t>(bytes, i) + bias;
      } else if (nibbles == Nibbles::kOfRow) {
        for (int64_t i = 0; i < width / 2; ++i)
          codes[2 * i] = element<uint8_t>(bytes, i) & 15, codes[2 * i + 1] = element<uint8_t>(bytes, i) >> 4;
      } else {
        const int64_t place = nibbles == Nibbles::kOfColumn ? row % 8 : row % 8 / 2 + row % 2 * 4;
        for (int64_t i = 0; i < width; ++i) codes[i] = (element<uint32_t>(bytes, i) + bias) >> 4 * place & 15;
      }
    }
  };
  each_line(first_line, ceil_div(first + count, height) - first_line, take_apart);
}

std::vector<float> StoredTable::read_numbers(int64_t first, int64_t count) const {
  const NumberReader read = reader_of(tensor_->dtype);
  std::vector<float> numbers(count * line_elements_);
  each_line(first, count, [&](int64_t line, const std::byte* bytes) {
    for (int64_t i = 0; i < line_elements_; ++i)
      numbers[(line - first) * line_elements_ + i] = read(bytes, i);
  });
  if (!std::ranges::all_of(numbers, [](float number) { return std::isfinite(number); }))
    reject("holds a number that is not finite");
  return numbers;
}

void StoredTable::reject(std::string_view objection) const {
  refuse("{}: tensor {} {}", file_->path().string(), printable(name_), objection);
}

void StoredTable::reject_shape(std::string_view objection) const {
  reject(fmt::format("has shape {}, but {}", tensor_->shape, objection));
}

}  // namespace vdcores
