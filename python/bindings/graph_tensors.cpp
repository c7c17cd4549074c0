#include "graph_tensors.h"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <utility>

#include "api/tensors.h"
#include "base/require.h"

namespace nb = nanobind;

namespace vdcores::graph {
namespace {

constexpr std::array kDTypes = {DType::kBf16, DType::kF32, DType::kI32};

nb::dlpack::dtype dlpack_type(DType dtype) {
  if (dtype == DType::kBf16) return {static_cast<uint8_t>(nb::dlpack::dtype_code::Bfloat), 16, 1};
  return dtype == DType::kF32 ? nb::dtype<float>() : nb::dtype<int32_t>();
}

bool has_plain_rows(const nb::ndarray<nb::ro>& array) {
  if (array.ndim() != 2) return array.ndim() != 1 || array.stride(0) == 1;
  return array.stride(1) == 1 && std::cmp_greater_equal(array.stride(0), array.shape(1));
}

template <class Array>
Tensor view(const std::string& name, nb::handle source, Array array) {
  const auto dtype = std::ranges::find(kDTypes, array.dtype(), dlpack_type);
  if (dtype == kDTypes.end())
    refuse("'{}' is {}, and must be bfloat16, float32 or int32", name,
           nb::str(nb::getattr(source, "dtype", nb::str("of another type"))).c_str());
  require(array.ndim() == 1 || array.ndim() == 2, "'{}' has {} dimensions, and must have one or two", name,
          array.ndim());
  const size_t last = array.ndim() - 1, rows = last == 0 ? 1 : array.shape(0), cols = array.shape(last);
  require(rows <= INT32_MAX && cols <= INT32_MAX, "'{}' is too large at {} x {}", name, rows, cols);
  check_shape(name, static_cast<int>(rows), static_cast<int>(cols));
  require(cols == 1 || array.stride(last) == 1,
          "the elements of a row of '{}' are {} apart, and must touch; copy it with Device's upload", name,
          array.stride(last));
  require(rows == 1 || array.stride(0) != 0, "'{}' repeats one row; copy it with Device's upload", name);
  const bool is_cuda = array.device_type() == nb::device::cuda::value;
  require(is_cuda || array.device_type() == nb::device::cpu::value ||
              array.device_type() == nb::device::cuda_host::value,
          "'{}' is neither in host memory nor on a CUDA device", name);
  return {.data = const_cast<void*>(static_cast<const void*>(array.data())),
          .dtype = *dtype,
          .rows = static_cast<int>(rows),
          .cols = static_cast<int>(cols),
          .row_stride = rows > 1 ? array.stride(0) : 0,
          .cuda_device = is_cuda ? array.device_id() : -1,
          .read_only = Array::ReadOnly,
          .owner = std::make_shared<Array>(std::move(array))};
}

}  // namespace

Tensor to_tensor(const std::string& name, nb::handle array) {
  if (nb::isinstance<Tensor>(array)) return nb::cast<Tensor>(array);
  if (nb::ndarray<> writable; !array.is_none() && nb::try_cast(array, writable, false))
    return view(name, array, std::move(writable));
  if (nb::ndarray<nb::ro> fixed; !array.is_none() && nb::try_cast(array, fixed, false))
    return view(name, array, std::move(fixed));
  refuse("'{}' is a {} that DLPack cannot export{}", name, nb::inst_name(array).c_str(),
         nb::hasattr(array, "requires_grad") ? "; if it requires a gradient, detach it" : "");
}

Tensor to_source(const std::string& name, nb::handle array) {
  using Dense = nb::ndarray<nb::ro, nb::c_contig>;
  if (nb::ndarray<nb::ro> given; !nb::isinstance<Tensor>(array) && !array.is_none() &&
                                 nb::try_cast(array, given, false) && !has_plain_rows(given))
    if (Dense dense; nb::try_cast(array, dense)) return view(name, array, std::move(dense));
  return to_tensor(name, array);
}

nb::object to_array(const Tensor& tensor) {
  require(tensor.form == Form::kPlain, "a packed or paged tensor cannot be exported");
  const nb::capsule owner(new Tensor(tensor), [](void* kept) noexcept { delete static_cast<Tensor*>(kept); });
  return nb::cast(nb::ndarray<nb::array_api>(
      tensor.data, {static_cast<size_t>(tensor.rows), static_cast<size_t>(tensor.cols)}, owner,
      {stride_bytes(tensor) / size_of(tensor.dtype), 1}, dlpack_type(tensor.dtype),
      tensor.cuda_device < 0 ? nb::device::cpu::value : nb::device::cuda::value,
      std::max(tensor.cuda_device, 0)));
}

DType to_dtype(const std::string& name) {
  const auto dtype = std::ranges::find(kDTypes, name, [](DType one) { return name_of(one); });
  require(dtype != kDTypes.end(), "a dtype is 'bf16', 'f32' or 'i32', not '{}'", name);
  return *dtype;
}

nb::object torch_stream(const Device& device) {
  if (device.cuda_device() < 0) return nb::none();
  const nb::object cuda = nb::module_::import_("sys").attr("modules").attr("get")("torch.cuda");
  if (cuda.is_none() || !nb::cast<bool>(cuda.attr("is_initialized")())) return nb::none();
  return cuda.attr("current_stream")(device.cuda_device());
}

}  // namespace vdcores::graph
