// Mixtures of experts, which python/vdcores/graph.py and family.py export.

#include "vdcores/experts.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "base/require.h"

namespace vdcores {
namespace {

using MaybeValue = std::optional<graph::Value>;

/// Defines a function that takes `Operands` and then the keywords of `ExpertOptions`.
template <class... Operands, class Call, class... Names>
void def_with_options(nanobind::module_& module, const char* name, Call call, Names... names) {
  using nanobind::literals::operator""_a;
  const auto with_options = [call](Operands... operands, int chosen, bool renormalize, float logit_scale,
                                   const MaybeValue& scales, const std::string& activation, float sharpness,
                                   float limit, float up_offset) {
    require(activation == "silu" || activation == "gelu_tanh",
            "the activation of experts must be silu or gelu_tanh, not '{}'", activation);
    return call(operands...,
                graph::ExpertOptions{chosen, renormalize, logit_scale, scales.value_or(graph::Value{}),
                                     activation == "silu" ? Function::kSilu : Function::kGeluTanh, sharpness,
                                     limit, up_offset});
  };
  module.def(name, with_options, names..., "chosen"_a, "renormalize"_a = true, "logit_scale"_a = 1.0,
             "scales"_a = nanobind::none(), "activation"_a = "silu", "sharpness"_a = 1.0, "limit"_a = 0.0,
             "up_offset"_a = 0.0);
}

}  // namespace

void bind_experts(nanobind::module_& module) {
  using nanobind::literals::operator""_a;
  using Value = graph::Value;
  def_with_options<Value, Value, Value, Value, Value, MaybeValue, MaybeValue, MaybeValue, std::string>(
      module, "experts",
      [](const Value& x, const Value& logits, const Value& gate, const Value& up, const Value& down,
         const MaybeValue& gate_bias, const MaybeValue& up_bias, const MaybeValue& down_bias,
         const std::string& name, const graph::ExpertOptions& options) {
        const Value none;
        return graph::experts(
            x, logits,
            {gate, up, down, gate_bias.value_or(none), up_bias.value_or(none), down_bias.value_or(none)},
            options, name);
      },
      "x"_a, "logits"_a, "gate"_a, "up"_a, "down"_a, nanobind::kw_only(), "gate_bias"_a = nanobind::none(),
      "up_bias"_a = nanobind::none(), "down_bias"_a = nanobind::none(), "name"_a = "");
  def_with_options<graph::Module, Value, Value, int, bool>(
      module, "expert_mlps",
      [](const graph::Module& m, const Value& x, const Value& logits, int inner, bool bias,
         const graph::ExpertOptions& options) {
        return graph::expert_mlps(m, x, logits, inner, options, bias);
      },
      "m"_a, "x"_a, "logits"_a, "inner"_a, nanobind::kw_only(), "bias"_a = false);
}

}  // namespace vdcores
