#include "models/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <system_error>

#include "base/portable.h"
#include "base/require.h"

namespace vdcores {
namespace {

struct Descriptor {
  int number;
  ~Descriptor() {
    if (number >= 0) close(number);
  }
};

[[noreturn]] void refuse_with_errno(const std::filesystem::path& path) {
  const std::string cause = std::generic_category().message(errno);
  refuse("{}: cannot be read: {}", path.string(), cause);
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe waits for a writer.
  const Descriptor file{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status = {};
  if (file.number < 0 || fstat(file.number, &status) != 0) refuse_with_errno(path);
  require(S_ISREG(status.st_mode), "{}: is not a regular file", path.string());
  if (status.st_size == 0) return;

  void* data = mmap(nullptr, status.st_size, PROT_READ, MAP_SHARED, file.number, 0);
  if (data == MAP_FAILED) refuse_with_errno(path);
  data_ = static_cast<char*>(data);
  size_ = status.st_size;
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) munmap(data_, size_);
}

void MappedFile::drop_pages(std::string_view part) const {
  // A fault also maps neighbouring pages, as far as their page table reaches.
  constexpr size_t kPageTableSpan = size_t{2} << 20;
  const size_t offset = part.data() - data_;
  const size_t lead = reinterpret_cast<uintptr_t>(part.data()) % kPageTableSpan;
  const size_t begin = offset - std::min(lead, offset);
  const size_t end = std::min(offset + round_up(lead + part.size(), kPageTableSpan) - lead, size_);
  madvise(data_ + begin, end - begin, MADV_DONTNEED);
}

void refuse_lfs_pointer(const std::filesystem::path& path, std::string_view content) {
  require(!content.starts_with("version https://git-lfs"),
          "{}: is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder", path.string());
}

bool is_listed(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

}  // namespace vdcores
