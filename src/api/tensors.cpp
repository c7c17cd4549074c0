#include "api/tensors.h"

#include "base/require.h"
#include "ops/attention/records.h"
#include "ops/linear/linear.h"

namespace vdcores::graph {

std::string place_name(int cuda_device) {
  return cuda_device < 0 ? "cpu" : fmt::format("cuda:{}", cuda_device);
}

void check_shape(const std::string& name, int rows, int cols) {
  constexpr int kLongestSide = 1 << 24;  // keeps offsets within a row group in 32 bits
  require(rows > 0 && cols > 0 && rows <= kLongestSide && cols <= kLongestSide,
          "'{}' is {} x {}, but each side must be from 1 to {}", name, rows, cols, kLongestSide);
}

void check_size(const std::string& name, int rows, int cols) {
  constexpr int64_t kMostElements = int64_t{1} << 32;
  require(int64_t{rows} * cols <= kMostElements, "'{}' is {} x {}, but a value has at most {} elements", name,
          rows, cols, kMostElements);
}

void check_view(const std::string& name, const Tensor& tensor) {
  check_shape(name, tensor.rows, tensor.cols);
  require(tensor.data != nullptr, "'{}' has no data", name);
  require(tensor.rows == 1 || tensor.row_stride == 0 || tensor.row_stride >= tensor.cols,
          "'{}' has {} columns and a row stride of {}, so its rows overlap or go backwards; copy it", name,
          tensor.cols, tensor.row_stride);
}

Layout layout_of(const std::string& name, const Tensor& tensor) {
  check_view(name, tensor);
  Layout layout{tensor.dtype, tensor.rows, tensor.cols};
  if (tensor.form != Form::kPlain) {
    layout.group = tensor.form == Form::kPaged ? kPageRows : kWeightGroup;
    return layout;
  }
  require(reinterpret_cast<uintptr_t>(tensor.data) % kUnitBytes == 0,
          "'{}' does not begin at a multiple of {} bytes; copy it with Device's upload", name, kUnitBytes);
  const int64_t stride = stride_bytes(tensor);
  if (tensor.rows == 1 || stride == layout.pitch()) return layout;
  require(stride % kUnitBytes == 0,
          "the rows of '{}' are {} bytes apart, which is no multiple of {}; pad them, as Device's allocate "
          "and upload do",
          name, stride, kUnitBytes);
  require(stride <= INT32_MAX / tensor.rows, "'{}' has a row stride and spans over 2 GiB; copy it", name);
  layout.stride = static_cast<int>(stride);
  return layout;
}

bool overlap(const Tensor& a, const Tensor& b) {
  const auto distance =
      static_cast<int64_t>(reinterpret_cast<uintptr_t>(b.data) - reinterpret_cast<uintptr_t>(a.data));
  if (distance < 0) return overlap(b, a);
  if (a.cuda_device != b.cuda_device || distance >= (a.rows - 1) * stride_bytes(a) + row_bytes(a))
    return false;
  if (a.rows == 1 || (b.rows > 1 && stride_bytes(a) != stride_bytes(b))) return true;
  // They may be different columns of one array.
  const int64_t column = distance % stride_bytes(a);
  return column < row_bytes(a) || column + row_bytes(b) > stride_bytes(a);
}

}  // namespace vdcores::graph
