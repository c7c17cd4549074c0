#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace vdcores {

/// Runs of `length` bytes that begin `step` apart. By default there is one, of any length.
struct Runs {
  int64_t length = 0, step = 0;
};

/// A file as it was when it was opened, even if it is moved or deleted later. It is read and not mapped,
/// because touching a mapped file that someone has cut short ends the process. Any thread may read.
class InputFile {
 public:
  /// Throws `InputError` unless `path` is a readable regular file.
  explicit InputFile(std::filesystem::path path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const { return size_; }

  /// Fills `out` from `offset` on. Throws `InputError` if the file has been written to.
  void read(int64_t offset, std::span<std::byte> out, Runs runs = {}) const;
  /// Up to `most` bytes from `offset` on.
  std::string text(int64_t offset, int64_t most) const;

 private:
  struct Descriptor {
    int number;
    ~Descriptor();
  };

  std::filesystem::path path_;
  Descriptor descriptor_;
  int64_t size_ = 0;
  int64_t written_ns_ = 0;
};

/// Throws `InputError` if `content` is the stub that a clone without Git LFS leaves in place of `path`.
void refuse_lfs_pointer(const std::filesystem::path& path, std::string_view content);

/// Whether a name from a file means one in the same folder, and can be shown.
bool is_plain_file_name(const std::string& name);

/// Whether anything has this name, be it only a link whose target is gone.
bool is_listed(const std::filesystem::path& path);

}  // namespace vdcores
