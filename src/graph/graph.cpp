#include "graph/graph.h"

namespace vdcores {

Value Graph::result(std::string name, int rows, int cols) {
  require(rows > 0 && cols > 0, "'{}' cannot have the shape {} x {}", name, rows, cols);
  values_.push_back({.name = std::move(name), .rows = rows, .cols = cols});
  return {static_cast<int>(values_.size()) - 1, rows, cols};
}

Value Graph::external(Tensor tensor) {
  const Value value = result(tensor.name, tensor.layout.rows, tensor.layout.cols);
  values_.back().external = static_cast<int>(externals_.size());
  externals_.push_back(std::move(tensor));
  return value;
}

Value Graph::argument(std::string name, Layout layout) {
  return external({std::move(name), layout, Storage::kArgument, arguments_++});
}

Value Graph::updated(Value before) {
  const int tensor = values_[before.id].external;
  require(tensor >= 0, "'{}' is not external, so it cannot be updated in place", name_of(before));
  const Value after = result(name_of(before), before.rows, before.cols);
  values_.back().external = tensor;
  return after;
}

void Graph::export_to(Value value, Value destination) {
  const int tensor = values_[destination.id].external;
  require(tensor >= 0 && value.rows <= destination.rows && value.cols <= destination.cols,
          "'{}' ({} x {}) needs an external tensor at least as large, and '{}' is not one", name_of(value),
          value.rows, value.cols, name_of(destination));
  values_[value.id].exports.push_back(tensor);
}

}  // namespace vdcores
