// What the sources that `vdcores_add_plugin` generates are made of. An operator of a plugin is a handler
// (see isa/ports.h) that may also have any of
//
//   static Value build(Graph&, const std::string& name, const Call&);   called by its `kName`
//   static Value replace_linear(...), replace_attention(...);           see `Plugin`
#pragma once

#include <algorithm>

#include "ops/backends/backends.h"
#include "ops/backends/kernels.h"
#include "ops/plugin.h"
#include "runtime/cpu/cpu_backend.h"

namespace vdcores {

/// Has the general kernel's handlers and the plugin's.
gpu::Kernel plugin_kernel();

template <class Operator>
void add_to(Plugin& plugin) {
  const auto replace = [&](auto function, auto replacement) {
    require(plugin.*function == Plugin{}.*function,
            "{} replaces what another operator of its plugin replaces", Operator::kName);
    plugin.*function = replacement;
    plugin.changes_models = true;
  };
  if constexpr (requires { &Operator::build; }) plugin.operators[Operator::kName] = &Operator::build;
  if constexpr (requires { &Operator::replace_linear; }) replace(&Plugin::linear, &Operator::replace_linear);
  if constexpr (requires { &Operator::replace_attention; })
    replace(&Plugin::attention, &Operator::replace_attention);
}

template <class... Operators>
Plugin make_plugin() {
  static cpu::Handlers handlers = [] {
    cpu::Handlers all = built_in_cpu_handlers();
    const cpu::Handlers own = cpu::instantiate(TypeList<Operators...>{});
    for (size_t index = 0; index < own.names.size(); ++index) {
      require(std::ranges::count(all.names, own.names[index]) == 0,
              "the plugin's handler '{}' has the name of another; give it a kName of its own",
              own.names[index]);
      all.names.push_back(own.names[index]);
      all.functions.push_back(own.functions[index]);
    }
    return all;
  }();

  Plugin plugin;
  (add_to<Operators>(plugin), ...);
  plugin.open_cpu = [](int threads, const std::optional<Machine>& imitated) {
    return cpu::make_backend(handlers, threads, imitated);
  };
  plugin.open_gpu = []([[maybe_unused]] int index) -> std::unique_ptr<Backend> {
#ifdef VDCORES_PLUGIN_WITH_CUDA
    std::vector<gpu::Kernel> kernels = built_in_kernels();
    kernels.push_back(plugin_kernel());
    return gpu::make_backend(std::move(kernels), index);
#else
    refuse("the plugin is for the CPU only; build it against a VDCores that has CUDA");
#endif
  };
  return plugin;
}

}  // namespace vdcores
