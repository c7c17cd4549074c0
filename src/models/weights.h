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
  /// Checks every tensor's shape and that all will fit, and takes their memory. The source may have tensors
  /// that the specs do not name only if they are `used` elsewhere.
  static DeviceWeights reserve(const WeightSpecs& specs, const WeightSource& source, Backend& backend,
                               std::set<std::string> used = {});
  /// Moves them in, a piece at a time.
  void fill(const WeightSource& source, const Progress& progress);
  /// Gives those that are `kept_in_bf16` new memory, and moves them again.
  void refill_in_bf16(const WeightSource& source);
  /// All three.
  static DeviceWeights load(const WeightSpecs& specs, const WeightSource& source, Backend& backend,
                            std::set<std::string> used = {});

  /// Null for an unknown name.
  std::byte* find(const std::string& name) const;
  /// Those that packed12 would have changed too much.
  const std::set<std::string>& kept_in_bf16() const { return kept_in_bf16_; }

 private:
  explicit DeviceWeights(Backend& backend) : backend_(&backend) {}
  void allocate(WeightSpecs specs, const WeightSource& source);

  Backend* backend_;
  WeightSpecs newest_;  // those of the last `allocate`
  std::vector<Buffer> shared_memory_;
  std::map<std::string, Buffer> memory_;  // of those that are rounded, and so may have to be replaced
  std::map<std::string, std::byte*> addresses_;
  std::set<std::string> kept_in_bf16_;
};

}  // namespace vdcores
