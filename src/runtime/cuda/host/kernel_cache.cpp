#include "runtime/cuda/host/kernel_cache.h"

#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <system_error>
#include <tuple>
#include <vector>

namespace vdcores::gpu {
namespace {

namespace fs = std::filesystem;
using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

constexpr size_t kDigestSize = 32;
// Others may read, so that a container's user can run what its builder compiled.
constexpr mode_t kFolderMode = 0755, kEntryMode = 0644;

/// An entry is code that we will run, so nobody else must have been able to write it.
bool is_trusted(int file, const struct stat& status) {
  struct statvfs volume{};
  if (fstatvfs(file, &volume) == 0 && (volume.f_flag & ST_RDONLY) != 0) return true;
  return (status.st_uid == geteuid() || status.st_uid == 0) && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

}  // namespace

// FNV-1a in 128 bits.
std::string digest_of(std::string_view text) {
  __extension__ using Wide = unsigned __int128;
  constexpr Wide kPrime = Wide{1} << 88 | 0x13B;
  Wide hash = Wide{0x6C62272E07BB0142} << 64 | 0x62B821756295C58D;
  for (const char byte : text) hash = (hash ^ static_cast<uint8_t>(byte)) * kPrime;
  return fmt::format("{:016x}{:016x}", static_cast<uint64_t>(hash >> 64), static_cast<uint64_t>(hash));
}

fs::path KernelCache::default_folder() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return fs::path(value != nullptr ? value : "");
  };
  if (fs::path chosen = variable("VDCORES_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const fs::path caches = variable("XDG_CACHE_HOME"); caches.is_absolute()) return caches / "vdcores";
  fs::path home = variable("HOME");
  if (const passwd* user = home.empty() ? getpwuid(geteuid()) : nullptr) home = user->pw_dir;
  return (home.empty() ? "/" : home) / ".cache" / "vdcores";
}

// An entry is the digest of its key and of all that follows, the log, a zero byte, and the image.
std::optional<CompiledCode> KernelCache::find(const std::string& key) const {
  const File file(fdopen(open((folder_ / key).c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC), "rb"),
                  std::fclose);
  struct stat status{};
  if (!file || fstat(fileno(file.get()), &status) != 0 || !is_trusted(fileno(file.get()), status) ||
      status.st_size > most_bytes_)
    return {};
  std::string entry(status.st_size, '\0');
  entry.resize(std::fread(entry.data(), 1, entry.size(), file.get()));
  const std::string body = entry.substr(std::min(kDigestSize, entry.size()));
  if (!entry.starts_with(digest_of(key + body))) return {};
  futimens(fileno(file.get()), nullptr);  // marks it as used, where that is allowed
  const size_t log_size = body.find('\0');
  return CompiledCode{body.substr(log_size + 1), body.substr(0, log_size)};
}

void KernelCache::store(const std::string& key, const CompiledCode& code) const {
  std::string draft = folder_ / "draft-XXXXXX";
  const auto check = [&](bool succeeded) {
    if (succeeded) return;
    const std::string cause = std::generic_category().message(errno);
    std::remove(draft.c_str());
    throw Error(fmt::format("the kernel cache in {} cannot be written: {}", folder_.string(), cause));
  };
  std::error_code ignored;  // the last folder fails for the same cause
  fs::create_directories(folder_.parent_path().parent_path(), ignored);
  mkdir(folder_.parent_path().c_str(), kFolderMode);
  check(mkdir(folder_.c_str(), kFolderMode) == 0 || errno == EEXIST);

  // Written whole under another name, so that no reader sees a part of it.
  const std::string body = code.log + '\0' + code.image, entry = digest_of(key + body) + body;
  const int descriptor = mkostemp(draft.data(), O_CLOEXEC);
  check(descriptor >= 0);
  const File file(fdopen(descriptor, "wb"), std::fclose);
  check(file && std::fwrite(entry.data(), entry.size(), 1, file.get()) == 1 && std::fflush(file.get()) == 0);
  check(fchmod(fileno(file.get()), kEntryMode) == 0 &&
        std::rename(draft.c_str(), (folder_ / key).c_str()) == 0);
  trim();
}

// Another process may be trimming too, so a file that has gone is no error.
void KernelCache::trim() const {
  std::vector<std::tuple<fs::file_time_type, int64_t, fs::path>> entries;
  std::error_code error;
  for (fs::directory_iterator at(folder_, error), end; at != end; at.increment(error)) {
    const std::string name = at->path().filename();
    const auto size = static_cast<int64_t>(at->file_size(error));
    const bool is_ours =
        name.starts_with("draft-") ||
        (name.size() == kDigestSize && name.find_first_not_of("0123456789abcdef") == name.npos);
    if (!error && is_ours) entries.emplace_back(at->last_write_time(error), size, at->path());
  }
  std::ranges::sort(entries, std::greater{});
  for (int64_t kept = 0; const auto& [used, size, path] : entries)
    if ((kept += size) > most_bytes_) fs::remove(path, error);
}

}  // namespace vdcores::gpu
