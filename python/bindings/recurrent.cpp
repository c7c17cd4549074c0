// Recurrent layers, for graphs and for families. Their signatures are in python/vdcores/_core.pyi.

#include "vdcores/recurrent.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

namespace vdcores {

void bind_recurrent(nanobind::module_& module) {
  using graph::Value;
  using nanobind::literals::operator""_a;
  module.def("causal_conv", graph::causal_conv, "m"_a, "x"_a, "taps"_a);
  module.def(
      "gated_delta_rule",
      [](const graph::Module& m, const Value& qkv, const Value& z, const Value& b, const Value& a,
         int key_heads, int value_heads, int key_dim, int value_dim, int taps, float eps) {
        return graph::gated_delta_rule(m, qkv, z, b, a,
                                       {key_heads, value_heads, key_dim, value_dim, taps, eps});
      },
      "m"_a, "qkv"_a, "z"_a, "b"_a, "a"_a, nanobind::kw_only(), "key_heads"_a, "value_heads"_a, "key_dim"_a,
      "value_dim"_a, "taps"_a = 4, "eps"_a = 1e-6);
  // The weights tell all sizes but that of a key.
  module.def(
      "delta_rule",
      [](const Value& qkv, const Value& z, const Value& b, const Value& a, const Value& state,
         const Value& taps, const Value& a_log, const Value& dt_bias, const Value& gain, int key_heads,
         int key_dim, float eps, const std::string& name) {
        return graph::delta_rule(qkv, z, b, a, {taps, a_log, dt_bias, gain}, state,
                                 {key_heads, a_log.cols(), key_dim, gain.cols(), taps.cols(), eps}, name);
      },
      "qkv"_a, "z"_a, "b"_a, "a"_a, "state"_a, nanobind::kw_only(), "taps"_a, "a_log"_a, "dt_bias"_a,
      "gain"_a, "key_heads"_a, "key_dim"_a, "eps"_a = 1e-6, "name"_a = "");
  module.def(
      "delta_rule_state_cols",
      [](int value_heads, int key_dim) {
        return graph::delta_rule_state_cols({1, value_heads, key_dim, key_dim});
      },
      nanobind::kw_only(), "value_heads"_a, "key_dim"_a);
}

}  // namespace vdcores
