#include "checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <limits>
#include <span>

#include "base/require.h"
#include "checkpoint/json_value.h"
#include "checkpoint/text_names.h"

namespace vdcores {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr int64_t kLengthBytes = 8;
constexpr int64_t kLongestHeader = 100'000'000;  // the format's own limit
constexpr int64_t kMostBytes = std::numeric_limits<int64_t>::max();

/// In pieces that stay in the cache.
template <class Stored>
void read_converted(const InputFile& file, int64_t offset, std::span<bf16> out, auto to_float) {
  constexpr size_t kPiece = 16384;
  std::vector<Stored> stored;
  for (size_t done = 0; done < out.size(); done += kPiece) {
    stored.resize(std::min(kPiece, out.size() - done));
    file.read(offset + static_cast<int64_t>(done * sizeof(Stored)),
              std::as_writable_bytes(std::span(stored)));
    std::ranges::transform(stored, &out[done], [&](Stored value) { return bf16(to_float(value)); });
  }
}

StoredTensor parse_tensor(const JsonValue& entry, int64_t data_bytes) {
  StoredTensor tensor{.dtype = entry["dtype"].string()};
  int64_t bytes = tensor.element_bytes();
  for (const JsonValue& extent : entry["shape"].items()) {
    tensor.shape.push_back(extent.integer(0, kMostBytes));
    if (__builtin_mul_overflow(bytes, tensor.shape.back(), &bytes)) extent.reject("no tensor is that large");
  }

  const JsonValue range = entry["data_offsets"];
  const std::vector<JsonValue> offsets = range.items();
  if (offsets.size() != 2) range.reject("it must have two entries");
  const int64_t begin = offsets[0].integer(0, kMostBytes);
  const int64_t end = offsets[1].integer(begin, kMostBytes);
  if (tensor.element_bytes() != 0 && end - begin != bytes) {
    range.reject(fmt::format("it spans {} bytes where the type and shape need {}", end - begin, bytes));
  }
  if (end > data_bytes) {
    offsets[1].reject(
        fmt::format("the data ends after {} bytes: the file is cut off; download it again", data_bytes));
  }
  tensor.begin = begin;
  tensor.end = end;
  return tensor;
}

}  // namespace

float half_to_float(uint16_t half) {
  const uint32_t magnitude = half & 0x7FFFU;
  const uint32_t rebias = magnitude >= 0x7C00U ? 255U - 31U : 127U - 15U;  // infinities and NaNs stay so
  const float value = magnitude < 0x0400U ? static_cast<float>(magnitude) * 0x1p-24F
                                          : bit_cast<float>((magnitude << 13) + (rebias << 23));
  return bit_cast<float>(bit_cast<uint32_t>(value) | (half & 0x8000U) << 16);
}

int StoredTensor::element_bytes() const {
  if (dtype == "F32" || dtype == "I32") return 4;
  if (dtype == "BF16" || dtype == "F16") return 2;
  return dtype == "U8" || dtype == "I8" || dtype == "F8_E4M3" || dtype == "F8_E8M0" ? 1 : 0;
}

bool StoredTensor::converts_to_bf16() const { return dtype == "BF16" || dtype == "F16" || dtype == "F32"; }

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : file_(path) {
  const std::string header = header_text();
  data_offset_ = kLengthBytes + std::ssize(header);
  for (const auto& [name, entry] : JsonValue::parse(header, path.string() + " (header)").members()) {
    if (name == "__metadata__") continue;
    if (!tensors_.emplace(text_name(name), parse_tensor(entry, file_.size() - data_offset_)).second)
      refuse("{}: has tensor {} both within and outside a language_model", path.string(),
             printable(text_name(name)));
    tensors_.at(text_name(name)).stored_name = name;
  }
  refuse_overlaps();
}

std::string SafetensorsFile::header_text() const {
  const std::string start = file_.text(0, 64), name = path().string();
  refuse_lfs_pointer(path(), start);
  require(file_.size() > kLengthBytes, "{}: is cut off after {} bytes; download it again", name,
          file_.size());
  int64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  require(length >= 0 && length <= kLongestHeader && start[kLengthBytes] == '{',
          "{}: is not a safetensors file; it starts with \"{}\"", name, printable(start.substr(0, 16)));
  require(length <= file_.size() - kLengthBytes, "{}: is cut off inside its header; download it again", name);
  return file_.text(kLengthBytes, length);
}

void SafetensorsFile::refuse_overlaps() const {
  std::multimap<int64_t, const decltype(tensors_)::value_type*> by_begin;
  for (const auto& entry : tensors_) {
    if (entry.second.end > entry.second.begin) by_begin.emplace(entry.second.begin, &entry);
  }
  int64_t previous_end = 0;
  std::string_view previous_name;
  for (const auto& [begin, entry] : by_begin) {
    if (begin < previous_end) {
      refuse("{}: tensors {} and {} overlap", path().string(), printable(previous_name),
             printable(entry->first));
    }
    previous_end = entry->second.end;
    previous_name = entry->first;
  }
}

void SafetensorsFile::read(const StoredTensor& tensor, int64_t first, int64_t count, bf16* out) const {
  const int size = tensor.element_bytes();
  require(tensor.converts_to_bf16() && first >= 0 && count >= 0 &&
              count <= (tensor.end - tensor.begin) / size - first,
          "{}: cannot read {} elements from element {} of a tensor", path().string(), count, first);
  const int64_t offset = data_offset_ + tensor.begin + first * size;
  const std::span values(out, count);
  if (tensor.dtype == "BF16") {
    file_.read(offset, std::as_writable_bytes(values));
  } else if (tensor.dtype == "F16") {
    read_converted<uint16_t>(file_, offset, values, [](uint16_t half) { return half_to_float(half); });
  } else {
    read_converted<float>(file_, offset, values, std::identity{});
  }
}

void SafetensorsFile::read(const StoredTensor& tensor, int64_t first, Runs runs,
                           std::span<std::byte> out) const {
  const int64_t gaps = runs.length > 0 ? (std::ssize(out) - 1) / runs.length * (runs.step - runs.length) : 0;
  require(first >= 0 && first + std::ssize(out) + gaps <= tensor.end - tensor.begin,
          "{}: cannot read {} bytes from byte {} of a tensor", path().string(), out.size(), first);
  file_.read(data_offset_ + tensor.begin + first, out, runs);
}

}  // namespace vdcores
