// Compiled kernels on disk. Any number of threads and processes may share the folder, and it may be deleted.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/cuda/host/nvrtc.h"

namespace vdcores::gpu {

/// 32 hexadecimal digits. They tell texts apart and show damage; they do not stand up to forgery.
std::string digest_of(std::string_view text);

class KernelCache {
 public:
  static constexpr int64_t kMostBytes = 512 << 20;

  /// VDCORES_CACHE_DIR, or `vdcores` in the user's cache folder.
  static std::filesystem::path default_folder();

  /// Beyond `most_bytes`, the entries that were used longest ago go.
  explicit KernelCache(const std::filesystem::path& root = default_folder(), int64_t most_bytes = kMostBytes)
      : folder_(root / "kernels"), most_bytes_(most_bytes) {}

  /// Nothing if the entry is absent or damaged, or if another user could have written it.
  std::optional<CompiledCode> find(const std::string& key) const;
  /// Throws `Error` with the cause if it cannot.
  void store(const std::string& key, const CompiledCode& code) const;

 private:
  void trim() const;

  std::filesystem::path folder_;
  int64_t most_bytes_;
};

}  // namespace vdcores::gpu
