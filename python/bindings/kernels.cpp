#include "engine/runner/kernels.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "checkpoint/checkpoint.h"
#include "engine/speculation/config.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace vdcores {
namespace {

std::vector<KernelReport> fill_cache(const std::string& model, const std::optional<std::string>& machine,
                                     std::string device, std::string quantization, std::string kv_cache_dtype,
                                     int max_num_seqs, int max_num_batched_tokens, bool enable_lora,
                                     std::string schedule, bool deterministic,
                                     const std::string& speculative_config,
                                     decltype(EngineOptions::on_compile) on_compile) {
  const EngineOptions options{.device = std::move(device),
                              .quantization = std::move(quantization),
                              .kv_cache_dtype = std::move(kv_cache_dtype),
                              .max_num_seqs = max_num_seqs,
                              .max_num_batched_tokens = max_num_batched_tokens,
                              .enable_lora = enable_lora,
                              .schedule = std::move(schedule),
                              .deterministic = deterministic,
                              .speculative_config = parse_speculative_config(speculative_config),
                              .on_compile = std::move(on_compile)};
  const nb::gil_scoped_release no_gil;
  return fill_kernel_cache(open_structure(model), options,
                           machine ? std::optional(Machine::named(*machine)) : std::nullopt);
}

}  // namespace

void bind_kernels(nb::module_& module) {
  module.attr("INCLUDE_FOLDERS") = VDCORES_INCLUDE_FOLDERS;
  nb::class_<KernelReport>(module, "KernelReport")
      .def_prop_ro("handlers",
                   [](const KernelReport& self) {
                     return std::vector(self.spec.handlers.begin(), self.spec.handlers.end());
                   })
      .def_prop_ro("registers", [](const KernelReport& self) { return self.usage.registers; })
      .def_prop_ro("stack_bytes", [](const KernelReport& self) { return self.usage.stack_bytes; })
      .def_prop_ro("spill_bytes", [](const KernelReport& self) { return self.usage.spill_bytes; })
      .def_prop_ro("serializes_wgmma", [](const KernelReport& self) { return self.usage.serializes_wgmma; });
  module.def("fill_kernel_cache", fill_cache, "model"_a, "machine"_a.none(), nb::kw_only(),
             "device"_a = "auto", "quantization"_a = "auto", "kv_cache_dtype"_a = "auto",
             "max_num_seqs"_a = 0, "max_num_batched_tokens"_a = 0, "enable_lora"_a = false, "schedule"_a = "",
             "deterministic"_a = false, "speculative_config"_a = "", "on_compile"_a = nb::none());
}

}  // namespace vdcores
