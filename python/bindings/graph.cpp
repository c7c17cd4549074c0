// The graph API, which python/vdcores/graph.py exports. Its signatures are in python/vdcores/_core.pyi.

#include "vdcores/graph.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "api/builder.h"
#include "api/device.h"
#include "base/dtype.h"
#include "base/require.h"
#include "graph_tensors.h"

namespace nb = nanobind;
using nb::literals::operator""_a;

namespace vdcores::graph {
namespace {

using Maybe = std::optional<Value>;
using ValueOrNumber = std::variant<Value, float>;
using Shape = std::vector<std::optional<int>>;
using Pages = std::vector<int32_t>;
using Sequences = std::vector<std::variant<std::tuple<int, int, Pages>, std::tuple<int, int, Pages, int>>>;

template <class Enum, class Names>
Enum named(const Names& names, const std::string& name) {
  std::string known;
  for (size_t index = 0; index < names.size(); ++index) {
    if (name == names[index]) return static_cast<Enum>(index);
    known.append(index > 0 ? ", " : "").append(names[index]);
  }
  refuse("'{}' is not one of {}", name, known);
}

/// As for an array, one dimension is a row. None is a side that each run chooses.
std::pair<int, int> to_shape(const std::string& name, const Shape& shape) {
  require(shape.size() == 1 || shape.size() == 2, "'{}' has {} dimensions, and must have one or two", name,
          shape.size());
  return {shape.size() == 1 ? 1 : shape.front().value_or(kAnyRows), shape.back().value_or(kAnyRows)};
}

/// Inputs and outputs become keywords of `run`, beside its own.
const std::string& as_keyword(const std::string& name) {
  require(name != "sequences" && name != "stream",
          "'{}' is an option of a run, so no input or output can have that name", name);
  return name;
}

Operand to_operand(const ValueOrNumber& operand) {
  return std::visit([](const auto& either) { return Operand(either); }, operand);
}

void wait_for_torch(const Device& device) {
  if (const nb::object stream = torch_stream(device); !stream.is_none()) stream.attr("synchronize")();
}

/// Does work that reads or writes arrays from the host, once PyTorch has finished with them.
template <class Work>
auto from_host(const Device& device, Work work) {
  wait_for_torch(device);
  const nb::gil_scoped_release no_gil;
  return work();
}

/// The consumer names the stream on which it will use the tensor: None is the default one, and -1 asks for no
/// order.
nb::object to_capsule(const Tensor& tensor, const nb::kwargs& options) {
  const nb::object array = to_array(tensor), given = options.attr("pop")("stream", nb::none());
  std::optional<intptr_t> stream;
  require(nb::try_cast(given, stream) && stream.value_or(0) >= -1, "a stream is None, -1 or a cudaStream_t");
  if (tensor.cuda_device >= 0 && stream != -1) {
    const nb::gil_scoped_release no_gil;
    order_stream_after_runs(tensor.cuda_device, reinterpret_cast<void*>(stream.value_or(0)));
  }
  return array.attr("__dlpack__")(**options);
}

void bind_tensor(nb::module_& module) {
  // Or NumPy would wrap the tensor in an array of one object.
  const auto to_numpy = [](nb::handle self, nb::handle dtype, std::optional<bool> copy) {
    const nb::module_ numpy = nb::module_::import_("numpy");
    return numpy.attr(copy.value_or(false) ? "array" : "asarray")(numpy.attr("from_dlpack")(self), dtype);
  };
  nb::class_<Tensor>(module, "Tensor")
      .def("__array__", to_numpy, "dtype"_a = nb::none(), "copy"_a = nb::none())
      .def_prop_ro("shape", [](const Tensor& self) { return std::pair(self.rows, self.cols); })
      .def_prop_ro("dtype", [](const Tensor& self) { return name_of(self.dtype); })
      .def("__dlpack__", to_capsule)
      .def("__dlpack_device__",
           [](const Tensor& self) { return to_array(self).attr("__dlpack_device__")(); });
}

void bind_device(nb::module_& module) {
  const auto allocate = [](const Device& self, const Shape& shape, const std::string& dtype) {
    const auto [rows, cols] = to_shape("a new tensor", shape);
    return self.allocate(to_dtype(dtype), rows, cols);
  };
  const auto copy = [](const Device& self, nb::handle source, nb::handle target) {
    const Tensor from = to_source("source", source), to = to_tensor("target", target);
    from_host(self, [&] { self.copy(from, to); });
  };
  const auto upload = [](const Device& self, nb::handle array, const std::optional<std::string>& dtype) {
    const Tensor from = to_source("array", array);
    return from_host(self, [&] { return self.upload(from, dtype ? to_dtype(*dtype) : from.dtype); });
  };
  const auto pack = [](const Device& self, const nb::args& arrays, int runs) {
    std::vector<Tensor> parts;
    for (const nb::handle array : arrays)
      parts.push_back(to_source(fmt::format("part {}", parts.size()), array));
    return from_host(self, [&] { return self.pack(parts, runs); });
  };
  const auto pack_gated = [](const Device& self, nb::handle gate, nb::handle up) {
    const Tensor gates = to_source("gate", gate), ups = to_source("up", up);
    return from_host(self, [&] { return self.pack_gated(gates, ups); });
  };
  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, int>(), "name"_a = "auto", "threads"_a = 0)
      .def("__str__", &Device::description)
      .def("allocate", allocate, "shape"_a, "dtype"_a = "f32")
      .def("copy", copy, "source"_a, "target"_a)
      .def("upload", upload, "array"_a, "dtype"_a = nb::none())
      .def("pack", pack, "parts"_a, "runs"_a = 1)
      .def("pack_gated", pack_gated, "gate"_a, "up"_a)
      .def("kv_cache", &Device::kv_cache, "pages"_a, "kv_heads"_a, "head_dim"_a)
      .def("synchronize", &Device::synchronize, nb::call_guard<nb::gil_scoped_release>());
}

/// Makes a method of `(program, tensors, options)` take tensors as keywords, and leaves the GIL while it
/// runs.
template <class Method>
auto with_keywords(Method method) {
  return [method](const Program& self, const Sequences& sequences, std::optional<uintptr_t> stream,
                  const nb::kwargs& arrays) {
    Tensors tensors;
    for (const auto [key, array] : arrays) {
      const auto name = nb::cast<std::string>(key);
      tensors[name] = to_tensor(name, array);
    }
    if (!stream)
      if (const nb::object current = torch_stream(self.device()); !current.is_none())
        stream = nb::cast<uintptr_t>(current.attr("cuda_stream"));
    RunOptions options{reinterpret_cast<void*>(stream.value_or(0))};
    for (const auto& sequence : sequences)
      options.sequences.push_back(
          std::visit([](const auto& fields) { return std::make_from_tuple<Sequence>(fields); }, sequence));
    const nb::gil_scoped_release no_gil;
    return (self.*method)(tensors, options);
  };
}

void bind_program(nb::module_& module) {
  nb::class_<Profile>(module, "Profile")
      .def_ro("summary", &Profile::summary)
      .def_ro("perfetto_json", &Profile::perfetto_json)
      .def_ro("svg", &Profile::svg);
  // Any other keyword may be a tensor's name, so the first position is kept free for further options.
  const auto sequences = "sequences"_a = nb::tuple();
  const auto stream = "stream"_a = nb::none();
  nb::class_<Program>(module, "Program")
      .def("run", with_keywords(&Program::run), nb::kw_only(), sequences, stream, "tensors"_a)
      .def("__call__", with_keywords(&Program::operator()), nb::kw_only(), sequences, stream, "tensors"_a)
      .def("trace", with_keywords(&Program::trace), nb::kw_only(), sequences, stream, "tensors"_a);

  const auto input = [](Graph& self, const std::string& name, const Shape& shape, const std::string& dtype) {
    const auto [rows, cols] = to_shape(name, shape);
    return self.input(as_keyword(name), to_dtype(dtype), rows, cols);
  };
  const auto of_array = [](auto method) {
    return [method](Graph& self, const std::string& name, nb::handle array) {
      return (self.*method)(name, to_tensor(name, array));
    };
  };
  const auto weight = [](Graph& self, const std::string& name, nb::handle array,
                         const std::string& quantization) {
    return self.weight(name, to_source(name, array), quantization);
  };
  const auto output = [](Graph& self, const std::string& name, const Value& value,
                         const std::optional<std::string>& dtype) {
    self.output(as_keyword(name), value, dtype ? std::optional(to_dtype(*dtype)) : std::nullopt);
  };
  // A path holds any text, so this takes both.
  using TextOrPath = std::filesystem::path;
  const auto inspect = [](const Graph& self, const std::string& machine, const TextOrPath& schedule,
                          const std::vector<int>& cores,
                          int rows) { return self.inspect(machine, schedule, cores, rows); };
  const auto listing = [](const Graph& self, bool fused, const TextOrPath& schedule) {
    return self.listing(fused, schedule);
  };
  const auto compile = [](const Graph& self, const Device& device, const TextOrPath& schedule) {
    wait_for_torch(device);  // it copies the weights
    return self.compile(device, schedule);
  };
  nb::class_<Graph>(module, "Graph")
      .def(nb::init<>())
      .def("input", input, "name"_a, "shape"_a, "dtype"_a = "f32")
      .def("constant", of_array(&Graph::constant), "name"_a, "array"_a)
      .def("weight", weight, "name"_a, "array"_a, nb::kw_only(), "quantization"_a = "none")
      .def("state", of_array(&Graph::state), "name"_a, "array"_a)
      .def("update", &Graph::update, "state"_a, "value"_a)
      .def("listing", listing, "fused"_a = false, "schedule"_a = "")
      .def("output", output, "name"_a, "value"_a, "dtype"_a = nb::none())
      .def("inspect", inspect, "machine"_a = "h100", "schedule"_a = "", "cores"_a = nb::make_tuple(0),
           "rows"_a = 1)
      .def("compile", compile, "device"_a, "schedule"_a = "");
}

/// `x[rows]` or `x[rows, columns]`, by slices without a step.
Value sliced(Value x, nb::handle key) {
  const nb::tuple keys = nb::isinstance<nb::tuple>(key) ? nb::borrow<nb::tuple>(key) : nb::make_tuple(key);
  require(keys.size() <= 2, "'{}' has two dimensions, not {}", x.name(), keys.size());
  for (int axis = 0; const nb::handle one : keys) {
    if (!nb::isinstance<nb::slice>(one)) throw nb::type_error("a value takes slices, such as x[:, 2:3]");
    const int side = axis == 0 ? x.rows() : x.cols(), length = side > 0 ? side : INT32_MAX;
    const auto [begin, end, step, count] = nb::borrow<nb::slice>(one).compute(length);
    require(step == 1, "a slice of '{}' cannot have a step", x.name());
    if (std::cmp_less(count, length)) x = slice(x, axis, static_cast<int>(begin), static_cast<int>(end));
    ++axis;
  }
  return x;
}

/// Or `if x > 0`, `0 < x < 1` and `max(x, 0)` would each build something else without a word.
bool is_true(const Value& value) {
  const auto* op = Builder::node_of(value).as<ir::Map>();
  if (op != nullptr && op->function >= Function::kEqual)
    throw nb::type_error("a comparison has no elements before a run; choose with `where`");
  return true;
}

/// What `==` and `!=` give. It serves `in` and `if`. A bool would also be a number, and `x * (x == 0)` zero.
struct SameObjectTest {
  bool holds;
};

void bind_value(nb::module_& module) {
  nb::class_<SameObjectTest>(module, "SameObjectTest").def("__bool__", [](SameObjectTest self) {
    return self.holds;
  });
  nb::class_<Value> value(module, "Value");
  value.def_prop_ro("shape", [](const Value& self) { return std::pair(self.rows(), self.cols()); })
      .def_prop_ro("name", &Value::name)
      .def(
          "__matmul__", [](const Value& a, const Value& b) { return matmul(a, b); }, nb::is_operator())
      .def_prop_ro("T", [](const Value& self) { return transpose(self); })
      .def("__getitem__", sliced)
      .def("__bool__", is_true)
      .def(
          "__eq__", [](nb::handle self, nb::handle other) { return SameObjectTest{self.is(other)}; },
          "other"_a.none())
      .def(
          "__ne__", [](nb::handle self, nb::handle other) { return SameObjectTest{!self.is(other)}; },
          "other"_a.none())
      .def("__neg__", [](const Value& self) { return self * -1.0F; });
  // Or NumPy would answer `value * array` with an operator for each element.
  value.attr("__array_ufunc__") = nb::none();
  const auto binary = [&](const char* method, Function function) {
    value.def(
        method, [=](const Value& a, const ValueOrNumber& b) { return map(function, a, to_operand(b)); },
        nb::is_operator());
  };
  const auto arithmetic = [&](const char* method, const char* reflected, Function function) {
    binary(method, function);
    value.def(reflected, [=](const Value& b, float a) { return map(function, a, b); }, nb::is_operator());
  };
  binary("__lt__", Function::kLess);
  binary("__le__", Function::kLessEqual);
  binary("__gt__", Function::kGreater);
  binary("__ge__", Function::kGreaterEqual);
  arithmetic("__add__", "__radd__", Function::kAdd);
  arithmetic("__sub__", "__rsub__", Function::kSubtract);
  arithmetic("__mul__", "__rmul__", Function::kMultiply);
  arithmetic("__truediv__", "__rtruediv__", Function::kDivide);
}

void bind_operators(nb::module_& module) {
  static const Value kNone;
  const float eps = LinearOptions{}.eps;
  const auto name = "name"_a = "";
  module.def(
      "linear",
      [](const Value& x, const Value& weight, const Maybe& gain, float epsilon, const Maybe& bias,
         const Maybe& add, const std::string& as) {
        return linear(x, weight, {gain.value_or(kNone), epsilon, bias.value_or(kNone), add.value_or(kNone)},
                      as);
      },
      "x"_a, "weight"_a, nb::kw_only(), "rms_gain"_a = nb::none(), "eps"_a = eps, "bias"_a = nb::none(),
      "add"_a = nb::none(), name);
  module.def("matmul", matmul, "a"_a, "b"_a, nb::kw_only(), "transpose_b"_a = false, name);
  module.def("rms_norm", rms_norm, "x"_a, "gain"_a, nb::kw_only(), "eps"_a = eps, name);
  module.def(
      "layer_norm",
      [](const Value& x, const Value& gain, const Maybe& bias, float epsilon, const std::string& as) {
        return layer_norm(x, gain, bias.value_or(kNone), epsilon, as);
      },
      "x"_a, "gain"_a, "bias"_a = nb::none(), nb::kw_only(), "eps"_a = eps, name);
  module.def("softmax", softmax, "x"_a, nb::kw_only(), name);
  module.def(
      "attention",
      [](const Value& qkv, const Value& cache, const Value& frequencies, int heads, int kv_heads, int window,
         float rope_scale, const Maybe& q_gain, const Maybe& k_gain, float epsilon, const Maybe& sinks,
         const std::string& as) {
        return attention(qkv, cache, frequencies,
                         {heads, kv_heads, window, rope_scale, q_gain.value_or(kNone), k_gain.value_or(kNone),
                          epsilon, 0, sinks.value_or(kNone)},
                         as);
      },
      "qkv"_a, "cache"_a, "frequencies"_a, nb::kw_only(), "heads"_a, "kv_heads"_a, "window"_a = 0,
      "rope_scale"_a = 1.0, "q_gain"_a = nb::none(), "k_gain"_a = nb::none(), "eps"_a = eps,
      "sinks"_a = nb::none(), name);
  module.def("head_norm", nb::overload_cast<const Value&, const Value&, float, const std::string&>(head_norm),
             "x"_a, "gain"_a, nb::kw_only(), "eps"_a = eps, name);
  module.def("head_norm", nb::overload_cast<const Value&, int, float, const std::string&>(head_norm), "x"_a,
             "gain"_a, nb::kw_only(), "eps"_a = eps, name);
  module.def(
      "rope",
      [](const Value& x, const std::vector<float>& frequencies, int head_dim, float scale,
         const std::string& as) { return rope(x, frequencies, {head_dim, scale}, as); },
      "x"_a, "frequencies"_a, nb::kw_only(), "head_dim"_a = 0, "scale"_a = 1.0, name);
  module.def(
      "attend",
      [](const Value& q, const Value& k, const Value& v, const Value& cache, int head_dim, int window,
         float score_scale, const Maybe& sinks, std::pair<float, int> growth, const std::string& as) {
        return attend(q, k, v, cache,
                      {head_dim, window, score_scale, sinks.value_or(kNone), {growth.first, growth.second}},
                      as);
      },
      "q"_a, "k"_a, "v"_a, "cache"_a, nb::kw_only(), "head_dim"_a, "window"_a = 0, "score_scale"_a = 0.0,
      "sinks"_a = nb::none(), "query_growth"_a = std::pair(0.F, 1), name);
  module.def("attend_again", attend_again, "q"_a, "earlier"_a, nb::kw_only(), name);
  module.def(
      "top_k",
      [](const Value& x, int k, const std::string& as) {
        const TopK largest = top_k(x, k, as);
        return std::pair(largest.values, largest.columns);
      },
      "x"_a, "k"_a, nb::kw_only(), name);
  module.def(
      "where",
      [](const Value& condition, const ValueOrNumber& a, const ValueOrNumber& b, const std::string& as) {
        return where(condition, to_operand(a), to_operand(b), as);
      },
      "condition"_a, "if_true"_a, "if_false"_a, nb::kw_only(), name);
  module.def(
      "slice",
      [](const Value& x, int begin, int end, int axis, const std::string& as) {
        return slice(x, axis, begin, end, as);
      },
      "x"_a, "begin"_a, "end"_a, nb::kw_only(), "axis"_a = 1, name);
  module.def("split", split, "x"_a, "widths"_a, nb::kw_only(), name);
  module.def("concat", concat, "parts"_a, nb::kw_only(), "axis"_a = 1, name);
  module.def(
      "reshape",
      [](const Value& x, const Shape& shape, const std::string& as) {
        const auto [rows, cols] = to_shape("a reshaped value", shape);
        return reshape(x, rows, cols, as);
      },
      "x"_a, "shape"_a, nb::kw_only(), name);
  module.def("transpose", transpose, "x"_a, nb::kw_only(), name);
  module.def("gather", gather, "table"_a, "indices"_a, nb::kw_only(), name);
  module.def("argmax", argmax, "x"_a, nb::kw_only(), name);
  module.def(
      "map",
      [](const std::string& function, const ValueOrNumber& a, const std::optional<ValueOrNumber>& b,
         const std::string& as) {
        const auto which = named<Function>(ir::function_names(), function);
        return b ? map(which, to_operand(a), to_operand(*b), as) : map(which, to_operand(a).value, as);
      },
      "function"_a, "a"_a, "b"_a = nb::none(), nb::kw_only(), name);
  module.def(
      "reduce",
      [](const std::string& reduction, const Value& x, int axis, const std::string& as) {
        return reduce(named<Reduction>(ir::reduction_names(), reduction), x, axis, as);
      },
      "reduction"_a, "x"_a, nb::kw_only(), "axis"_a = 1, name);
  module.def("call", call, "op"_a, "inputs"_a, "parameters"_a = nb::tuple(), nb::kw_only(), name);
  module.def("load_plugin", [](const std::filesystem::path& path) { load_plugin(path); }, "path"_a);
}

}  // namespace
}  // namespace vdcores::graph

namespace vdcores {

void bind_family(nb::module_& module);
void bind_experts(nb::module_& module);
void bind_recurrent(nb::module_& module);
void bind_examine(nb::module_& module);

void bind_graph(nb::module_& module) {
  graph::bind_tensor(module);
  graph::bind_device(module);
  graph::bind_value(module);
  graph::bind_program(module);
  graph::bind_operators(module);
  bind_family(module);
  bind_experts(module);
  bind_recurrent(module);
  bind_examine(module);
}

}  // namespace vdcores
