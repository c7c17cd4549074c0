// Weights as programs read them, and their way from a checkpoint to a device.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "graph/weight_spec.h"
#include "runtime/backend.h"

namespace vdcores {

using Progress = std::function<void(int64_t bytes_done, int64_t bytes_total)>;

/// The one copy of a model's weights.
class DeviceWeights {
 public:
  /// Checks every tensor's shape and that all will fit, then moves them a piece at a time.
  DeviceWeights(const WeightSpecs& specs, const WeightSource& source, Backend& backend,
                const Progress& progress);

  /// Null for an unknown name.
  std::byte* find(const std::string& name) const;

 private:
  Buffer memory_;
  std::map<std::string, int64_t> offsets_;
};

}  // namespace vdcores
