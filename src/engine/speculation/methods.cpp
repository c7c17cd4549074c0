#include "engine/speculation/methods.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "base/require.h"
#include "engine/speculation/draft_checkpoint.h"
#include "ops/plugin.h"

namespace vdcores {
namespace {

struct NamedMethod {
  std::string_view name;
  bool has_files;
  std::shared_ptr<DraftMethod> (*open)(const MethodSetting&);
};

constexpr NamedMethod kMethods[] = {
    {"none", false, nullptr},      {"ngram", false, open_ngram}, {"draft_model", true, open_draft_model},
    {"eagle3", true, open_eagle3}, {"mtp", false, open_mtp},     {"dflash", true, open_dflash}};

/// Of an engine that is asked for nothing. A plugin's own attention may not know a verifying step.
std::string default_method() { return plugin().changes_models ? "none" : "ngram"; }

const NamedMethod& method_of(const SpeculativeConfig& config) {
  const bool has_files = !config.model.empty();
  require(has_files || !config.method.empty() || config.num_speculative_tokens == 0,
          "speculative_config needs a method or a model");
  const std::string of_files = has_files ? method_of_files(config.model) : default_method();
  std::string name = config.method.empty() ? of_files : config.method;
  if (name == "qwen3_next_mtp" || name == "qwen3_5_mtp") name = "mtp";  // vLLM's older names
  const auto* method = std::ranges::find(kMethods, name, &NamedMethod::name);
  require(method != std::end(kMethods), "speculative_config: the method must be one of {}, not '{}'",
          fmt::join(kMethods | std::views::transform(&NamedMethod::name), ", "), printable(name));
  require(method->has_files == has_files, "speculative_config: the method {} {} model", name,
          has_files ? "takes no" : "needs a");
  require(!has_files || name == of_files, "speculative_config: the method is {}, but '{}' is for {}", name,
          config.model, printable(of_files));
  require(name == "ngram" || (config.prompt_lookup_min == 0 && config.prompt_lookup_max == 0),
          "speculative_config: prompt_lookup_min and prompt_lookup_max are for the method ngram");
  return *method;
}

}  // namespace

std::shared_ptr<DraftMethod> open_draft_method(const ModelSource& target, const EngineOptions& options,
                                               bool is_gpu) {
  const SpeculativeConfig& config = options.speculative_config;
  require(config.num_speculative_tokens >= 0 && config.num_speculative_tokens <= kMaxSpeculativeTokens,
          "speculative_config: num_speculative_tokens must be from 1 to {}, not {}", kMaxSpeculativeTokens,
          config.num_speculative_tokens);
  const NamedMethod& method = method_of(config);
  if (method.open == nullptr) return nullptr;
  // A draft is not rounded further than to packed12, since each token that it misses costs more than its
  // bytes.
  const bool is_unchanged = options.quantization == "auto" || options.quantization == "none";
  return method.open({config,
                      {target, Schedule::parse(options.schedule).fusions,
                       is_unchanged ? options.quantization
                       : is_gpu     ? "packed12"
                                    : "auto",
                       is_gpu}});
}

SpeculativeConfig none_unless_asked(SpeculativeConfig config) {
  if (config == SpeculativeConfig{}) config.method = "none";
  return config;
}

void MethodSetting::require_fit(std::string_view key, int of_draft, int of_target) const {
  require(of_draft == of_target, "the draft '{}' does not fit the model: its {} is {}, and the model's is {}",
          config.model, key, of_draft, of_target);
}

}  // namespace vdcores
