// A weight as programs read it, described by the stored tensors that it is made of.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ops/formats/format.h"

namespace vdcores {

/// One stored tensor, or some rows of a stored matrix.
struct WeightPart {
  std::string name;
  int rows = 0;
  int first_row = 0;
  int stored_rows = 0;  // 0 if the part is all of it

  int rows_of_tensor() const { return stored_rows > 0 ? stored_rows : rows; }

  bool operator==(const WeightPart&) const = default;
};

/// Each part is cut into `runs` equal runs of rows, and the parts' runs alternate.
struct WeightSpec {
  std::vector<WeightPart> parts;
  int cols = 0;  // 0 for vectors, whose elements are then the "rows" that alternate
  int runs = 1;
  WeightFormat format = WeightFormat::kBf16;  // only weights of one format can be merged
  float offset = 0;  // is added to a vector's elements, for gains that are stored as w and mean 1 + w

  int rows() const;
  /// As if it were bf16.
  Layout layout() const;
  Layout stored_layout() const;

  bool operator==(const WeightSpec&) const = default;
};

/// By the names under which programs bind them.
using WeightSpecs = std::map<std::string, WeightSpec>;

}  // namespace vdcores
