#include "models/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>

#include "base/require.h"
#include "models/json_value.h"

namespace vdcores {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr size_t kLengthBytes = 8;
constexpr uint64_t kLongestHeader = 100'000'000;  // the format's own limit
constexpr int64_t kMostBytes = std::numeric_limits<int64_t>::max();

/// 0 for a type that cannot be read. Such a tensor is an error only if the model needs it.
int element_bytes(std::string_view dtype) {
  return dtype == "F32" ? 4 : dtype == "BF16" || dtype == "F16" ? 2 : 0;
}

// A header of any length may precede the data, so nothing in the file is aligned.
template <class T>
T load(const char* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

float half_to_float(uint16_t half) {
  const uint32_t magnitude = half & 0x7FFFU;
  const uint32_t rebias = magnitude >= 0x7C00U ? 255U - 31U : 127U - 15U;  // infinities and NaNs stay so
  const float value = magnitude < 0x0400U ? static_cast<float>(magnitude) * 0x1p-24F
                                          : bit_cast<float>((magnitude << 13) + (rebias << 23));
  return bit_cast<float>(bit_cast<uint32_t>(value) | (half & 0x8000U) << 16);
}

StoredTensor parse_tensor(const JsonValue& entry, std::string_view data) {
  StoredTensor tensor{.dtype = entry["dtype"].string()};
  int64_t bytes = element_bytes(tensor.dtype);
  for (const JsonValue& extent : entry["shape"].items()) {
    tensor.shape.push_back(extent.integer(0, kMostBytes));
    if (__builtin_mul_overflow(bytes, tensor.shape.back(), &bytes)) extent.reject("no tensor is that large");
  }

  const JsonValue range = entry["data_offsets"];
  const std::vector<JsonValue> offsets = range.items();
  if (offsets.size() != 2) range.reject("it must have two entries");
  const int64_t begin = offsets[0].integer(0, kMostBytes);
  const int64_t end = offsets[1].integer(begin, kMostBytes);
  if (tensor.converts_to_bf16() && end - begin != bytes) {
    range.reject(fmt::format("it spans {} bytes where the type and shape need {}", end - begin, bytes));
  }
  if (end > std::ssize(data)) {
    offsets[1].reject(
        fmt::format("the data ends after {} bytes: the file is cut off; download it again", data.size()));
  }
  tensor.bytes = data.substr(begin, end - begin);
  return tensor;
}

}  // namespace

bool StoredTensor::converts_to_bf16() const { return element_bytes(dtype) != 0; }

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : path_(path), file_(path) {
  const std::string_view header = header_text();
  const std::string_view data = file_.bytes().substr(kLengthBytes + header.size());
  for (const auto& [name, entry] : JsonValue::parse(header, path.string() + " (header)").members()) {
    if (name != "__metadata__") tensors_.emplace(name, parse_tensor(entry, data));
  }
  refuse_overlaps();
}

std::string_view SafetensorsFile::header_text() const {
  const std::string_view bytes = file_.bytes();
  const std::string name = path_.string();
  refuse_lfs_pointer(path_, bytes);
  require(bytes.size() > kLengthBytes, "{}: is cut off after {} bytes; download it again", name,
          bytes.size());
  const auto length = load<uint64_t>(bytes.data());
  require(length <= kLongestHeader && bytes[kLengthBytes] == '{',
          "{}: is not a safetensors file; it starts with \"{}\"", name, printable(bytes.substr(0, 16)));
  require(length <= bytes.size() - kLengthBytes, "{}: is cut off inside its header; download it again", name);
  return bytes.substr(kLengthBytes, length);
}

void SafetensorsFile::refuse_overlaps() const {
  std::multimap<const char*, const decltype(tensors_)::value_type*> by_address;
  for (const auto& entry : tensors_) {
    if (!entry.second.bytes.empty()) by_address.emplace(entry.second.bytes.data(), &entry);
  }
  const char* previous_end = file_.bytes().data();
  std::string_view previous_name;
  for (const auto& [address, entry] : by_address) {
    if (address < previous_end) {
      refuse("{}: tensors {} and {} overlap", path_.string(), printable(previous_name),
             printable(entry->first));
    }
    previous_end = address + entry->second.bytes.size();
    previous_name = entry->first;
  }
}

void SafetensorsFile::read(const StoredTensor& tensor, int64_t first, int64_t count, bf16* out) const {
  const int size = element_bytes(tensor.dtype);
  require(size != 0 && first >= 0 && count >= 0 && count <= std::ssize(tensor.bytes) / size - first,
          "{}: cannot read {} elements from element {} of a tensor", path_.string(), count, first);
  if (count == 0) return;
  const std::string_view part = tensor.bytes.substr(first * size, count * size);
  const char* in = part.data();
  if (tensor.dtype == "BF16") {
    std::memcpy(out, in, part.size());
  } else if (tensor.dtype == "F16") {
    for (int64_t i = 0; i < count; ++i) out[i] = bf16(half_to_float(load<uint16_t>(in + 2 * i)));
  } else {
    for (int64_t i = 0; i < count; ++i) out[i] = bf16(load<float>(in + 4 * i));
  }
  file_.drop_pages(part);
}

}  // namespace vdcores
