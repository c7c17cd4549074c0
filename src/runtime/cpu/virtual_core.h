#pragma once

#include <chrono>
#include <vector>

#include "runtime/cpu/core.h"
#include "runtime/cpu/cpu_backend.h"

namespace vdcores::cpu {

/// Follows one core's streams. It never blocks, so that a thread can take turns at many.
class VirtualCore {
 public:
  VirtualCore(const Frame& frame, const Handlers& handlers, int index, std::byte* memory);

  bool has_finished() const { return next_task_ == streams_.tasks.count; }

  /// Whether there is a next task, and all that it loads has been written.
  bool is_ready();
  /// While it is not: brings a little more of that task's weights into the cache, if any are left.
  bool prefetch();
  /// Runs that task.
  void advance();

  /// What stood in the way when it was last not ready.
  const Fault& obstacle() const { return obstacle_; }

 private:
  bool is_written(const code::Load& load) const;

  const Frame& frame_;
  const Handlers& handlers_;
  const code::CoreIndex& streams_;
  Core core_;
  uint32_t next_task_ = 0;
  size_t prefetched_bytes_ = 0;
  uint64_t free_since_ = 0;  // for time stamps
  Fault obstacle_{};
};

}  // namespace vdcores::cpu
