#include "engine/runner/kernels.h"

#include <algorithm>

#include "base/parallel.h"
#include "engine/runner/acceptor.h"
#include "engine/runner/program_cache.h"
#include "engine/runner/sampler.h"
#include "engine/runner/sizing.h"
#include "engine/runner/speculator.h"
#include "engine/speculation/methods.h"
#include "engine/validation.h"
#include "ops/backends/backends.h"
#include "ops/formats/round_weights.h"
#include "ops/plugin.h"
#include "runtime/cuda/host/driver.h"

namespace vdcores {

std::vector<KernelSpec> kernels_of(const ModelConfig& config, const std::shared_ptr<const ServedModel>& model,
                                   const EngineOptions& options, const Machine& machine,
                                   const DraftMethod* method) {
  RunnerLimits limits = choose_step_limits(config, options, true);
  const Schedule schedule = schedule_of(options);
  if (method != nullptr) choose_speculation_limits(*model, *method, schedule, true, limits);
  const StepTensors tensors(*model, row_bucket(std::max(limits.max_rows, kNarrowRows + 1), true),
                            row_bucket(limits.max_samples(), true), method);
  // The sizes of the pools, and an adapter's rank, change no handler.
  ProgramFacts facts{model, tensors, machine, schedule, {.pages = 2}, config.vocab, 1};
  if (method != nullptr) facts.speculate_with(*method, limits);
  std::vector<ProgramKey> keys = gpu_program_keys(facts, limits.max_rows, limits.max_samples());
  if (options.enable_lora && !plugin().changes_models) {
    const std::vector<ProgramKey> adapted = with_adapters(keys, 1, schedule);
    keys.insert(keys.begin(), adapted.begin(), adapted.end());
  }

  std::vector<KernelSpec> all(keys.size()), distinct;
  parallel_for(keys.size(), [&](size_t index) { all[index] = kernel_of_step(facts, keys[index]); });
  std::ranges::copy(
      Sampler::kernels(tensors.logits, machine, facts.schedule, method != nullptr ? kDraftPlacesEnd : 0),
      std::back_inserter(all));
  if (method != nullptr) all.push_back(Acceptor::kernel(facts));
  for (const KernelSpec& spec : all)
    if (std::ranges::count(distinct, spec) == 0) distinct.push_back(spec);
  return distinct;
}

std::vector<KernelReport> fill_kernel_cache(const ModelSource& model, const EngineOptions& options,
                                            const std::optional<Machine>& machine) {
  check_options(options);
  const std::string device = options.device == "auto" ? "cuda" : options.device;
  const Machine target = machine ? *machine : open_device(device, 0, {})->machine();
  require(target.architecture > 0, "the CPU has no kernels to compile; name a GPU or a machine");

  gpu::KernelCompiler compiler(gpu::Nvrtc::find(machine ? 0 : gpu::driver_version()), {target.architecture},
                               all_handlers());
  const std::shared_ptr<DraftMethod> method = open_draft_method(model, options, true);
  const std::vector<KernelSpec> specs = kernels_of(
      model.config, served_model(model, options, true, method.get()), options, target, method.get());
  for (const KernelSpec& spec : specs) compiler.begin(compiler.source_of(spec));
  for (const JobSpec& job : rounding_jobs()) compiler.begin(gpu::KernelCompiler::source_of(job));
  compiler.finish(options.on_compile);
  if (const std::string problem = compiler.take_cache_problem(); !problem.empty()) refuse("{}", problem);

  std::vector<KernelReport> reports;
  reports.reserve(specs.size());
  for (const KernelSpec& spec : specs)
    reports.push_back({spec, gpu::KernelUsage::of(compiler.begin(compiler.source_of(spec)).get())});
  return reports;
}

}  // namespace vdcores
