// Runs device code on the host, by defining every function of ptx.h. See docs/emulator.md.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace vdcores::emulator {

struct Grid {
  int blocks = 1;
  int threads = 32;  ///< in each block, in whole warps
  size_t shared_bytes = 0;
  uint64_t seed = 0;  ///< fixes the order of threads and copies
};

/// Runs `kernel` once in every thread of the grid, all resident at once, on the calling OS thread.
/// Throws `std::runtime_error` if it misuses the hardware, and passes on whatever it throws. The other
/// threads are then dropped where they stand, without running destructors.
void launch(const Grid& grid, const std::function<void()>& kernel);

/// A prefetch has no other effect.
inline std::function<void(const void* from)> on_prefetch;

}  // namespace vdcores::emulator
