#include "checkpoint/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "base/require.h"
#include "checkpoint/json_value.h"

namespace vdcores {
namespace {

[[noreturn]] void refuse_with_errno(const std::filesystem::path& path) {
  const std::string cause = std::generic_category().message(errno);
  refuse("{}: cannot be read: {}", path.string(), cause);
}

struct stat status_of(int descriptor, const std::filesystem::path& path) {
  struct stat status = {};
  if (descriptor < 0 || fstat(descriptor, &status) != 0) refuse_with_errno(path);
  return status;
}

int64_t written_ns(const struct stat& status) {
#ifdef __APPLE__
  const timespec time = status.st_mtimespec;
#else
  const timespec time = status.st_mtim;
#endif
  return time.tv_sec * int64_t{1'000'000'000} + time.tv_nsec;
}

}  // namespace

InputFile::Descriptor::~Descriptor() {
  if (number >= 0) close(number);
}

// Without O_NONBLOCK, opening a named pipe waits for a writer.
InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)), descriptor_{open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)} {
  const struct stat status = status_of(descriptor_.number, path_);
  require(S_ISREG(status.st_mode), "{}: is not a regular file", path_.string());
  size_ = status.st_size;
  written_ns_ = written_ns(status);
}

void InputFile::read(int64_t offset, std::span<std::byte> out, Runs runs) const {
  if (runs.length == runs.step) runs.length = runs.step = std::ssize(out);
  for (int64_t done = 0; !out.empty();) {
    const int64_t in_run = done % runs.length;
    const ssize_t count =
        pread(descriptor_.number, out.data(), std::min<int64_t>(runs.length - in_run, std::ssize(out)),
              offset + done / runs.length * runs.step + in_run);
    if (count == 0) break;
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) refuse_with_errno(path_);
    done += count;
    out = out.subspan(count);
  }
  // Afterwards, so that a write during the read shows too.
  const struct stat status = status_of(descriptor_.number, path_);
  require(out.empty() && status.st_size == size_ && written_ns(status) == written_ns_,
          "{}: has changed since it was opened; load it again", path_.string());
}

std::string InputFile::text(int64_t offset, int64_t most) const {
  std::string text(std::clamp<int64_t>(size_ - offset, 0, most), '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

void refuse_lfs_pointer(const std::filesystem::path& path, std::string_view content) {
  require(!content.starts_with("version https://git-lfs"),
          "{}: is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder", path.string());
}

bool is_plain_file_name(const std::string& name) {
  return !name.empty() && std::filesystem::path(name).filename() == name && printable(name) == name;
}

bool is_listed(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

}  // namespace vdcores
