#pragma once

#include <cstddef>
#include <filesystem>
#include <string_view>

namespace vdcores {

/// A whole file, mapped read-only.
class MappedFile {
 public:
  /// Throws `InputError` unless `path` is a readable regular file.
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::string_view bytes() const { return {data_, size_}; }

  /// Takes the pages under `part` of `bytes()` out of this process's memory. They stay readable.
  void drop_pages(std::string_view part) const;

 private:
  char* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace vdcores
