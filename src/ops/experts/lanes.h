#pragma once

#include "runtime/cuda/compute_core.h"

namespace vdcores::experts {

/// The threads of a team, for work in which each keeps a part in its registers. On the CPU there is one.
template <class Core>
struct Lanes {
  static constexpr int kCount = Core::kIsGpu ? ptx::kWarpSize : 1;

  VD_DEVICE static int index() {
    if constexpr (Core::kIsGpu) return gpu::lane_index();
    return 0;
  }
  VD_DEVICE static uint32_t largest(uint32_t value) {
    if constexpr (Core::kIsGpu) return ptx::largest_of_lanes(value);
    return value;
  }
  /// Of the lanes before this one.
  VD_DEVICE static int sum_before(int value) {
    if constexpr (Core::kIsGpu) return gpu::running_sum<kCount>(value) - value;
    return 0;
  }
};

}  // namespace vdcores::experts
