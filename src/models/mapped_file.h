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

/// Throws `InputError` if `content` is the stub that a clone without Git LFS leaves in place of `path`.
void refuse_lfs_pointer(const std::filesystem::path& path, std::string_view content);

/// Whether anything has this name, be it only a link whose target is gone.
bool is_listed(const std::filesystem::path& path);

}  // namespace vdcores
