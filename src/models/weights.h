// Weights as programs read them, and their way from a checkpoint to a device.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/layout.h"
#include "checkpoint/checkpoint.h"
#include "runtime/backend.h"

namespace vdcores {

/// A checkpoint's tensor, or a share of the rows of a joined one.
struct WeightPart {
  std::string name;
  int rows = 0;
};

/// A constant made of checkpoint tensors. Each part is cut into `runs` equal runs of rows, and the
/// parts' runs alternate.
struct WeightSpec {
  std::vector<WeightPart> parts;
  int cols = 0;  // 0 for vectors, whose elements are then the "rows" that alternate
  int runs = 1;

  int rows() const;
  Layout layout() const;

  /// Writes rows `span` to `out`, which stands for the span's first row group. A vector comes whole.
  void pack(const WeightSource& source, Span span, std::byte* out) const;
};

/// By the names under which graphs declare them.
using WeightSpecs = std::map<std::string, WeightSpec>;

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
