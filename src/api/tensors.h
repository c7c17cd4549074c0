// Users' tensors, as the compiler sees them.
#pragma once

#include <string>

#include "base/layout.h"
#include "vdcores/graph.h"

namespace vdcores::graph {

inline int64_t row_bytes(const Tensor& tensor) { return int64_t{tensor.cols} * size_of(tensor.dtype); }

inline int64_t stride_bytes(const Tensor& tensor) {
  return (tensor.row_stride != 0 ? tensor.row_stride : tensor.cols) * size_of(tensor.dtype);
}

inline std::byte* row_address(const Tensor& tensor, int64_t row = 0) {
  return static_cast<std::byte*>(tensor.data) + row * stride_bytes(tensor);
}

/// "cpu" or "cuda:N".
std::string place_name(int cuda_device);

void check_shape(const std::string& name, int rows, int cols);
/// Refuses an input or a result so large that cutting it into tasks would exhaust the host.
void check_size(const std::string& name, int rows, int cols);
/// Refuses what is no matrix at all.
void check_view(const std::string& name, const Tensor& tensor);

/// Refuses a tensor that loads and stores cannot reach where it lies.
Layout layout_of(const std::string& name, const Tensor& tensor);

/// Whether two plain tensors share a byte. With different strides, whether they might.
bool overlap(const Tensor& a, const Tensor& b);

}  // namespace vdcores::graph
