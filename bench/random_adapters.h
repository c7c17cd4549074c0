#pragma once

#include <cstdint>
#include <filesystem>

#include "checkpoint/config.h"

namespace vdcores::bench {

/// Writes PEFT adapters with seeded random weights on all seven projections, into a temporary directory
/// that it removes.
class RandomAdapters {
 public:
  struct Adapter {
    std::filesystem::path folder;
    int64_t weight_bytes = 0;
  };

  RandomAdapters() = default;
  RandomAdapters(const RandomAdapters&) = delete;
  RandomAdapters& operator=(const RandomAdapters&) = delete;
  ~RandomAdapters();

  /// `index` is the seed, and differs between calls.
  Adapter write(const ModelConfig& config, int index, int rank);

 private:
  std::filesystem::path root_;
};

}  // namespace vdcores::bench
