// What the commands `inspect` and `trace` call.

#include "engine/examine.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "engine/speculation/config.h"
#include "graph/schedule.h"

namespace nb = nanobind;
using nb::literals::operator""_a;

namespace vdcores {

void bind_examine(nb::module_& module) {
  using Notice = decltype(EngineOptions::on_notice);
  using Numbers = std::vector<int>;
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  module.def(
      "inspect_model",
      [](const std::string& model, const Numbers& contexts, int prefill, const std::string& schedule,
         const std::string& quantization, const std::string& kv_cache_dtype, bool deterministic,
         const std::string& speculative_config, const Notice& on_notice, const std::string& machine,
         const Numbers& cores, bool graph) {
        return inspect_model(model, {contexts, prefill},
                             {.quantization = quantization,
                              .kv_cache_dtype = kv_cache_dtype,
                              .schedule = schedule,
                              .deterministic = deterministic,
                              .speculative_config = parse_speculative_config(speculative_config),
                              .on_notice = on_notice},
                             {machine, cores, graph});
      },
      "model"_a, nb::kw_only(), "contexts"_a, "prefill"_a, "schedule"_a, "quantization"_a,
      "kv_cache_dtype"_a = "auto", "deterministic"_a = false, "speculative_config"_a = "", "on_notice"_a,
      "machine"_a, "cores"_a, "graph"_a, without_gil);
  module.def(
      "trace_model",
      [](const std::string& model, const Numbers& contexts, int prefill, const std::string& schedule,
         const std::string& quantization, const std::string& kv_cache_dtype, bool deterministic,
         const std::string& speculative_config, const Notice& on_notice, const std::string& device,
         int threads, const std::string& title, double window_us) {
        return trace_model(model, {contexts, prefill},
                           {.device = device,
                            .quantization = quantization,
                            .kv_cache_dtype = kv_cache_dtype,
                            .threads = threads,
                            .schedule = schedule,
                            .deterministic = deterministic,
                            .speculative_config = parse_speculative_config(speculative_config),
                            .on_notice = on_notice},
                           {title, window_us});
      },
      "model"_a, nb::kw_only(), "contexts"_a, "prefill"_a, "schedule"_a, "quantization"_a,
      "kv_cache_dtype"_a = "auto", "deterministic"_a = false, "speculative_config"_a = "", "on_notice"_a,
      "device"_a, "threads"_a, "title"_a, "window_us"_a, without_gil);
  module.def(
      "save_schedule",
      [](const std::string& schedule, const std::string& path) { Schedule::parse(schedule).save(path); },
      "schedule"_a, "path"_a);
}

}  // namespace vdcores
