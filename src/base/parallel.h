#pragma once

#include <cstddef>
#include <functional>

namespace vdcores {

/// Calls `work(i)` for each i below `count`, on a few threads. `report(i)` follows each on the calling
/// thread. The first exception stops the rest, and is thrown here.
void parallel_for(size_t count, const std::function<void(size_t)>& work,
                  const std::function<void(size_t)>& report = {}, size_t most_threads = 16);

}  // namespace vdcores
