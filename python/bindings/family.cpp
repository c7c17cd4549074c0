// Model families, which python/vdcores/family.py exports. Their signatures are in python/vdcores/_core.pyi.

#include "vdcores/family.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "base/require.h"

namespace nb = nanobind;
using nb::literals::operator""_a;

namespace vdcores::graph {
namespace {

void bind_config(nb::module_& module) {
  nb::class_<Config>(module, "Config")
      .def_ro("vocab", &Config::vocab)
      .def_ro("hidden", &Config::hidden)
      .def_ro("inner", &Config::inner)
      .def_ro("layers", &Config::layers)
      .def_ro("heads", &Config::heads)
      .def_ro("kv_heads", &Config::kv_heads)
      .def_ro("head_dim", &Config::head_dim)
      .def_ro("eps", &Config::eps)
      .def_ro("tied_embeddings", &Config::tied_embeddings)
      .def_ro("rope_frequencies", &Config::rope_frequencies)
      .def_ro("rope_scale", &Config::rope_scale)
      .def("has", &Config::has, "key"_a)
      .def("flag", &Config::flag, "key"_a, "fallback"_a = false)
      .def("integer", &Config::integer, "key"_a, "fallback"_a = nb::none())
      .def("number", &Config::number, "key"_a, "fallback"_a = nb::none())
      .def("text", &Config::text, "key"_a, "fallback"_a = nb::none())
      .def("texts", &Config::texts, "key"_a)
      .def("of_layer", &Config::of_layer, "index"_a, "is_sliding"_a)
      .def("reject", &Config::reject, "key"_a, "objection"_a);
}

void bind_module(nb::module_& module) {
  const auto attend = [](const Module& self, const Value& q, const Value& k, const Value& v, int head_dim,
                         int window, float score_scale, const std::optional<Value>& sinks) {
    return self.attend(q, k, v, {head_dim, window, score_scale, sinks.value_or(Value{})});
  };
  nb::class_<Module> type(module, "Module");
  type.def_prop_ro("name", &Module::name)
      .def("__getitem__", [](const Module& self, const std::string& child) { return self[child]; })
      .def("__getitem__", [](const Module& self, int index) { return self[index]; })
      .def("matrix", &Module::matrix, "tensor"_a, "rows"_a, "cols"_a)
      .def("row", &Module::row, "tensor"_a, "cols"_a, "offset"_a = 0.0)
      .def("embed", &Module::embed, "tokens"_a, "vocab"_a, "cols"_a)
      .def("linear", &Module::linear, "x"_a, "cols"_a, "bias"_a = false)
      .def("linears", &Module::linears, "x"_a, "widths"_a)
      .def("rms_norm", &Module::rms_norm, "x"_a, "eps"_a, "gain_offset"_a = 0.0)
      .def("head_norm", &Module::head_norm, "x"_a, "head_dim"_a, "eps"_a, "gain_offset"_a = 0.0)
      .def("attend", attend, "q"_a, "k"_a, "v"_a, nb::kw_only(), "head_dim"_a, "window"_a = 0,
           "score_scale"_a = 0.0, "sinks"_a = nb::none())
      .def("previous", &Module::previous, "x"_a);
  // Every number is a child, so `for layer in layers` would never end.
  type.attr("__iter__") = nb::none();
}

/// A function of Python's that returns a value. It may keep its arguments, so it gets copies.
template <class... Arguments>
auto returning_value(const char* what, std::function<nb::object(Arguments...)> function) {
  return [what, function = std::move(function)](const Arguments&... arguments) {
    const nb::gil_scoped_acquire gil;
    const nb::object result = function(arguments...);
    if (!nb::isinstance<Value>(result))
      refuse("{} must return a Value, not {}", what, nb::inst_name(result).c_str());
    return nb::cast<Value>(result);
  };
}

void bind_blocks(nb::module_& module) {
  module.def(
      "register_family",
      [](const std::string& model_type, const std::string& defaults,
         std::function<nb::object(Module, Config, Value)> logits, const std::string& multimodal_type) {
        register_family(
            {model_type, defaults, returning_value("a family", std::move(logits)), multimodal_type});
      },
      "model_type"_a, "defaults"_a, "logits"_a, "multimodal_type"_a = "");
  module.def(
      "configured_rope", [](const Value& x, const Config& config) { return rope(x, config); }, "x"_a,
      "config"_a);
  module.def(
      "self_attention",
      [](const Module& m, const Config& config, const Value& x, bool qkv_bias, bool output_bias, int window,
         bool head_norms, float gain_offset, bool sinks, float score_scale) {
        return self_attention(m, config, x,
                              {qkv_bias, output_bias, window, head_norms, gain_offset, sinks, score_scale});
      },
      "m"_a, "config"_a, "x"_a, nb::kw_only(), "qkv_bias"_a = false, "output_bias"_a = false, "window"_a = 0,
      "head_norms"_a = false, "gain_offset"_a = 0.0, "sinks"_a = false, "score_scale"_a = 0.0);
  module.def("gated_mlp", nb::overload_cast<const Module&, const Config&, const Value&, bool>(gated_mlp),
             "m"_a, "config"_a, "x"_a, "bias"_a = false);
  module.def("language_head", language_head, "root"_a, "config"_a, "x"_a);
  module.def(
      "decoder",
      [](const Module& root, const Config& config, const Value& tokens,
         std::function<nb::object(Module, int, Value)> layer) {
        return decoder(root, config, tokens, returning_value("a layer", std::move(layer)));
      },
      "root"_a, "config"_a, "tokens"_a, "layer"_a);
  module.def("sliding_windows", sliding_windows, "config"_a, "enabled"_a = true, "full_layers"_a = 0,
             "full_every"_a = 0);
}

}  // namespace
}  // namespace vdcores::graph

namespace vdcores {

void bind_family(nb::module_& module) {
  graph::bind_config(module);
  graph::bind_module(module);
  graph::bind_blocks(module);
}

}  // namespace vdcores
