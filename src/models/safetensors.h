#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.h"
#include "models/mapped_file.h"

namespace vdcores {

struct StoredTensor {
  std::string dtype;  // as the file spells it: "BF16", "F16", "F32", "I64", ...
  std::vector<int64_t> shape;
  std::string_view bytes;

  bool converts_to_bf16() const;
};

/// A mapped safetensors file whose header agrees with itself and with the file's length.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  const std::map<std::string, StoredTensor, std::less<>>& tensors() const { return tensors_; }

  /// Converts `count` elements from `first` on, and lets go of the pages that held them.
  void read(const StoredTensor& tensor, int64_t first, int64_t count, bf16* out) const;

 private:
  std::string_view header_text() const;
  void refuse_overlaps() const;

  std::filesystem::path path_;
  MappedFile file_;
  std::map<std::string, StoredTensor, std::less<>> tensors_;
};

}  // namespace vdcores
