#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "checkpoint/input_file.h"

namespace vdcores {

float half_to_float(uint16_t half);

struct StoredTensor {
  std::string dtype;  // as the file spells it: "BF16", "F16", "F32", "I64", ...
  std::vector<int64_t> shape;
  int64_t begin = 0, end = 0;  // of its bytes, after the header
  std::string stored_name;

  /// 0 for a type that cannot be read. Such a tensor is an error only if the model needs it.
  int element_bytes() const;
  bool converts_to_bf16() const;
};

/// A safetensors file whose header agrees with itself and with the file's length.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return file_.path(); }
  /// By their `text_name`.
  const std::map<std::string, StoredTensor, std::less<>>& tensors() const { return tensors_; }

  /// Converts `count` elements from `first` on.
  void read(const StoredTensor& tensor, int64_t first, int64_t count, bf16* out) const;
  /// Fills `out` with the tensor's bytes from `first` on.
  void read(const StoredTensor& tensor, int64_t first, Runs runs, std::span<std::byte> out) const;

 private:
  std::string header_text() const;
  void refuse_overlaps() const;

  InputFile file_;
  int64_t data_offset_ = 0;
  std::map<std::string, StoredTensor, std::less<>> tensors_;
};

}  // namespace vdcores
