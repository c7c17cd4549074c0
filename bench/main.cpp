// vdcores-bench: times the engine that `vdcores generate` uses. See docs/engine.md.

#include <algorithm>
#include <cstdio>
#include <exception>
#include <functional>
#include <numeric>
#include <utility>

#include "base/require.h"
#include "cases.h"
#include "checkpoint/checkpoint.h"
#include "engine/engine_core.h"
#include "engine/speculation/config.h"
#include "engine/speculation/methods.h"
#include "examine.h"
#include "host_only.h"
#include "random_adapters.h"
#include "workload.h"

namespace vdcores::bench {
namespace {

void notify(const std::string& text) { fmt::print(stderr, "vdcores-bench: {}\n", text); }

/// An engine just large enough for every case. Throws if one does not fit the model.
EngineOptions options_for(const Plan& plan, const std::string& model, const ModelConfig& config) {
  EngineOptions options{
      .device = plan.device,
      .kv_cache_dtype = plan.kv_cache_dtype,
      .max_num_batched_tokens = plan.max_num_batched_tokens,
      .threads = plan.threads,
      .deterministic = plan.deterministic,
      .speculative_config = none_unless_asked(parse_speculative_config(plan.speculative_config)),
      .on_notice = notify};
  options.on_compile = [told = false](int /*done*/, int total) mutable {
    if (!std::exchange(told, true)) notify(fmt::format("compiling {} GPU kernels", total));
  };
  options.enable_lora = std::ranges::max(plan.cases, {}, &Case::adapters).adapters > 0;
  for (const Case& one : plan.cases) {
    const int prompt = std::max(one.prefill, plan.stall);
    const int context = std::ranges::max(one.contexts);
    const int needed = std::max(prompt, context + plan.steps * most_tokens_per_step(plan)) + 1;
    require(needed <= config.max_positions, "a case needs {} positions, but {} has {}", needed, model,
            config.max_positions);
    const int longest = std::min(std::max(prompt, context) + growth_of(plan), config.max_positions);
    const int sequences = static_cast<int>(one.contexts.size()) + (one.churn || plan.stall > 0 ? 1 : 0);
    const int64_t kv_tokens = std::accumulate(one.contexts.begin(), one.contexts.end(), int64_t{prompt}) +
                              int64_t{sequences + 1} * (growth_of(plan) + kPageTokens);
    options.max_model_len = std::max(options.max_model_len, longest);
    options.max_num_seqs = std::max(options.max_num_seqs, sequences);
    options.kv_cache_tokens = std::max(options.kv_cache_tokens, kv_tokens);
    options.max_loras = std::max(options.max_loras, one.adapters);
  }
  require(plan.max_num_batched_tokens == 0 || plan.max_num_batched_tokens >= options.max_num_seqs,
          "--max-num-batched-tokens is {}, but a case runs {} sequences", plan.max_num_batched_tokens,
          options.max_num_seqs);
  if (options.max_loras > 0) options.max_lora_rank = std::ranges::max(plan.ranks);
  return options;
}

/// One untimed run comes first, which compiles programs and brings up the clocks.
double median_of(int repeats, const std::function<double()>& measure) {
  measure();
  std::vector<double> times(repeats);
  std::ranges::generate(times, measure);
  std::ranges::sort(times);
  return (times[(repeats - 1) / 2] + times[repeats / 2]) / 2;
}

/// One model, loaded once for all its cases.
class ModelBench {
 public:
  ModelBench(const Plan& plan, const std::string& model, const std::string& quantization, const Case& first)
      : ModelBench(plan, model, quantization, first, open_model(model).config) {}

  Result measure(const Case& one) {
    if (std::exchange(schedule_, one.schedule) != one.schedule) runner_->set_schedule(one.schedule);
    if (plan_.accept) check_forced_rounds(one);
    Workload workload(engine_, one, plan_, next_prompt_seed_);
    Result result{
        .model = model_, .device = engine_.info().device, .weight_format = engine_.info().weight_format};
    // A recurrent model computes the end of a cached prompt again, with many more experts than a token has.
    const auto forget_experts = [&] { runner_->forget_expert_use(); };
    result.ms_per_step = median_of(plan_.repeats, [&] { return workload.ms_per_step(forget_experts); });
    if (plan_.host_only.empty())
      result.experts = runner_->take_expert_use(static_cast<int>(one.contexts.size()) *
                                                (1 + (plan_.accept ? most_drafts() : 0)));
    result.contexts = workload.contexts();
    result.tokens_per_step = workload.tokens_per_step();
    result.host_bytes = workload.heap_while_running() - heap_when_loaded_;
    result.bytes_per_step = mean_bytes_per_step(one, result);
    result.roof_ms = median_of(plan_.repeats, [&] { return runner_->read_roof_ms(result.bytes_per_step); });
    if (one.prefill > 0) result.ttft_ms = median_of(plan_.repeats, [&] { return workload.ttft_ms(); });
    // The worst of all runs, the first included, since a user would wait for a compilation too.
    for (int i = 0; plan_.stall > 0 && i < plan_.repeats; ++i) {
      result.stall_ms = std::max(result.stall_ms.value_or(0), workload.stall_ms(plan_.stall));
    }
    return result;
  }

 private:
  ModelBench(const Plan& plan, const std::string& model, const std::string& quantization, const Case& first,
             const ModelConfig& config)
      : plan_(plan), model_(model), schedule_(first.schedule), engine_(open(config, quantization)) {
    for (int i = 0; i < std::ranges::max(plan.cases, {}, &Case::adapters).adapters; ++i) {
      const auto [folder, weight_bytes] = adapter_files_.write(config, i, plan.rank_of(i));
      engine_.load_adapter(adapter_name(i), folder.string());
      adapter_bytes_.push_back(weight_bytes);
    }
    heap_when_loaded_ = heap_bytes();
  }

  Engine open(const ModelConfig& config, const std::string& quantization) {
    EngineOptions options = options_for(plan_, model_, config);
    options.schedule = schedule_;
    options.quantization = quantization;
    std::unique_ptr<EngineCore> core = plan_.host_only.empty()
                                           ? open_engine(model_, options)
                                           : open_host_only(config, plan_.host_only, options);
    runner_ = &core->runner();
    if (plan_.accept) core->force_accepts(*plan_.accept);
    return EngineCore::wrap(std::move(core));
  }

  [[nodiscard]] int most_drafts() const {
    return runner_->draft_method() != nullptr ? runner_->draft_method()->traits().most_drafts : 0;
  }

  void check_forced_rounds(const Case& one) const {
    const int drafts = most_drafts(), most_rows = runner_->limits().max_verified_rows;
    require(drafts > 0 && plan_.accept <= drafts, "--accept is {}, but {} tokens are drafted",
            plan_.accept.value_or(0), drafts);
    require(std::ssize(one.contexts) * (1 + drafts) <= most_rows,
            "--accept: {} sequences with {} drafts each are more than the {} rows that a step verifies",
            one.contexts.size(), drafts, most_rows);
    require(one.sampling != "mask", "--accept: a request with a token mask gets no draft");
  }

  [[nodiscard]] int64_t mean_bytes_per_step(const Case& one, const Result& result) const {
    std::vector<int> contexts = result.contexts;
    const int adapters_read = std::min(one.adapters, static_cast<int>(contexts.size()));
    for (int& context : std::span(contexts).first(contexts.size() - (one.churn ? 1 : 0))) {
      context += static_cast<int>(plan_.steps * result.tokens_per_step) / 2;
    }
    return std::accumulate(adapter_bytes_.begin(), adapter_bytes_.begin() + adapters_read,
                           runner_->bytes_per_step(contexts) + result.experts.value_or(ExpertUse{}).bytes +
                               runner_->bytes_per_draft(plan_.accept ? most_drafts() : 0));
  }

  const Plan& plan_;
  std::string model_;
  std::string schedule_;
  RandomAdapters adapter_files_;
  std::vector<int64_t> adapter_bytes_;
  Runner* runner_ = nullptr;
  Engine engine_;
  uint64_t next_prompt_seed_ = 0;
  int64_t heap_when_loaded_ = 0;
};

void run(const Plan& plan) {
  // Loading is slow, so a mistake about the last model is found before the first is loaded.
  for (const std::string& model : plan.models) options_for(plan, model, open_model(model).config);
  for (const std::string& model : plan.models)
    for (const std::string& quantization : plan.quantizations) {
      std::optional<ModelBench> bench;
      for (const Case& one : plan.cases) {
        // A case's memory must not include what the one before left in the prefix cache.
        if (!bench || !plan.host_only.empty()) bench.emplace(plan, model, quantization, one);
        report(plan, one, bench->measure(one), &one == plan.cases.data());
      }
    }
}

}  // namespace
}  // namespace vdcores::bench

int main(int argc, char** argv) {
  using namespace vdcores::bench;
  try {
    if (run_inspect_or_trace(argc, argv)) return 0;
    if (const std::optional<Plan> plan = parse_flags(argc, argv)) run(*plan);
    return 0;
  } catch (const vdcores::InputError& error) {
    notify(error.what());
    return 2;
  } catch (const std::exception& error) {
    notify(error.what());
    return 1;
  }
}
