#include "graph/weight_spec.h"

#include "ops/formats/storage.h"

namespace vdcores {

int WeightSpec::rows() const {
  int total = 0;
  for (const WeightPart& part : parts) total += part.rows;
  return total;
}

Layout WeightSpec::layout() const {
  return cols == 0 ? Layout{DType::kBf16, 1, rows()} : Layout{DType::kBf16, rows(), cols, kWeightGroup};
}

Layout WeightSpec::stored_layout() const {
  return cols == 0 ? layout() : FormatInfo::of(format).layout(rows(), cols);
}

}  // namespace vdcores
