// Tensors to and from Python, by DLPack and without a copy.
#pragma once

#include <nanobind/nanobind.h>

#include <string>

#include "vdcores/graph.h"

namespace vdcores::graph {

/// A view of any array of one or two dimensions, which it keeps alive. A vector is one row.
Tensor to_tensor(const std::string& name, nanobind::handle array);

/// The same for an array that is about to be copied, and so may have any strides.
Tensor to_source(const std::string& name, nanobind::handle array);

/// An object with `__dlpack__` and `__dlpack_device__`.
nanobind::object to_array(const Tensor& tensor);

/// "bf16", "f32" or "i32".
DType to_dtype(const std::string& name);

/// PyTorch's current stream on the device, or None if PyTorch does not use the device.
nanobind::object torch_stream(const Device& device);

}  // namespace vdcores::graph
