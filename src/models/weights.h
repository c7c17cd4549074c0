// Weights as programs read them, and their way from a checkpoint to a device.
#pragma once

#include <functional>
#include <map>
#include <set>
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
  /// Checks every tensor's shape and that all will fit, then moves them a piece at a time. The source
  /// may have tensors that the specs do not name only if they are `used` elsewhere.
  DeviceWeights(const WeightSpecs& specs, const WeightSource& source, Backend& backend,
                const Progress& progress, std::set<std::string> used = {});

  /// Null for an unknown name.
  std::byte* find(const std::string& name) const;
  /// Those that packed12 would have changed too much. They are in bf16, whatever their specs say.
  const std::set<std::string>& kept_in_bf16() const { return kept_in_bf16_; }

 private:
  void load(const WeightSpecs& specs, const WeightSource& source, Backend& backend, const Progress& progress);

  std::vector<Buffer> shared_memory_;
  std::map<std::string, Buffer> memory_;  // of those that are rounded, and so may have to be replaced
  std::map<std::string, std::byte*> addresses_;
  std::set<std::string> kept_in_bf16_;
};

}  // namespace vdcores
