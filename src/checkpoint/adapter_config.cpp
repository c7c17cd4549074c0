#include "checkpoint/adapter_config.h"

#include <algorithm>
#include <cmath>
#include <regex>
#include <set>
#include <utility>

#include "base/require.h"
#include "checkpoint/input_file.h"
#include "checkpoint/json_value.h"
#include "vdcores/engine.h"

namespace vdcores {
namespace {

bool is_set(const JsonValue& value) { return value && !(value.is_list() && value.items().empty()); }

void refuse_other_computations(const JsonValue& json) {
  if (!json["peft_type"] || json["peft_type"].string() != "LORA")
    json["peft_type"].reject("only LORA adapters are supported");
  if (json["use_dora"].boolean_or(false)) json["use_dora"].reject("DoRA is not supported");
  for (const char* key : {"lora_bias", "use_qalora"})
    if (json[key].boolean_or(false)) json[key].reject("only plain LoRA is supported");
  for (const char* key : {"alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication",
                          "target_parameters", "use_bdlora"})
    if (is_set(json[key])) json[key].reject("only plain LoRA is supported");
  for (const char* key : {"modules_to_save", "trainable_token_indices"})
    if (is_set(json[key])) json[key].reject("an adapter cannot replace the base model's weights");
  if (json["bias"] && json["bias"].string() != "none")
    json["bias"].reject("an adapter cannot replace the base model's biases");

  if (const JsonValue init = json["init_lora_weights"]; init.is_string()) {
    if (!std::set<std::string>{"eva", "gaussian", "mica", "nora", "orthogonal"}.contains(init.string()))
      init.reject(
          "that method may change the base weights; convert the adapter to plain LoRA when saving it");
  }
}

/// A setting and its exceptions, whose keys are regular expressions for the end of a module's name. The
/// first in the file that matches wins.
class PerModule {
 public:
  PerModule(const std::filesystem::path& file, const JsonValue& json, const char* usual,
            const char* exceptions)
      : usual_(json[usual]) {
    constexpr size_t kLongestKey = 256;  // std::regex recurses
    if (!json[exceptions] || json[exceptions].members().empty()) return;
    for (const std::string& key : keys_as_written(file, exceptions)) {
      const JsonValue value = json[exceptions][key];
      if (key.size() > kLongestKey) value.reject("its key is too long for a module's name");
      if (std::regex_search(key, std::regex(R"(\\[AZzaNU])")))  // std::regex would take them for letters
        value.reject("its key has an escape that only Python knows; write ^ and $ for the ends");
      try {
        exceptions_.emplace_back(std::regex("(.*\\.)?(" + key + ")"), value);
      } catch (const std::regex_error&) {
        value.reject("its key is not a regular expression that can be read");
      }
    }
  }

  const JsonValue& of(const std::string& module) const {
    for (const auto& [pattern, value] : exceptions_)
      if (std::regex_match(module, pattern)) return value;
    return usual_;
  }

 private:
  JsonValue usual_;
  std::vector<std::pair<std::regex, JsonValue>> exceptions_;
};

bool names(const JsonValue& list, const std::string& module) {
  return std::ranges::any_of(list.items(), [&](const JsonValue& name) {
    return name.string() == module || module.ends_with(fmt::format(".{}", name.string()));
  });
}

/// `layers` is a number or a list of them.
bool lies_in(const JsonValue& layers, const std::string& module) {
  return std::ranges::any_of(layers.is_list() ? layers.items() : std::vector{layers}, [&](const auto& layer) {
    return module.find(fmt::format(".layers.{}.", layer.number())) != std::string::npos;
  });
}

/// A regular expression in place of a list of names is not judged, since Python's dialect is not ours.
const char* key_that_leaves_out(const JsonValue& json, const std::string& module) {
  const JsonValue excluded = json["exclude_modules"], targets = json["target_modules"];
  if (excluded.is_list() && names(excluded, module)) return "exclude_modules";
  if (!targets.is_list()) return nullptr;
  if (!names(targets, module)) return "target_modules";
  const bool is_named_in_full = std::ranges::count(targets.items(), module, &JsonValue::string) > 0;
  const JsonValue layers = json["layers_to_transform"];
  return is_set(layers) && !is_named_in_full && !lies_in(layers, module) ? "layers_to_transform" : nullptr;
}

/// EVA drops modules that the lists still name.
bool lists_its_modules(const JsonValue& json) {
  const JsonValue init = json["init_lora_weights"];
  return json["target_modules"].is_list() && !json["exclude_modules"].is_string() &&
         (!init.is_string() || init.string() != "eva");
}

constexpr auto kConfigFile = "adapter_config.json";

// PEFT saves an adapter that has a name, and a trainer each checkpoint, in a folder inside the one given.
[[noreturn]] void refuse_folder(const std::filesystem::path& folder) {
  std::error_code ignored;
  std::set<std::string> near;
  if (is_listed(folder.parent_path() / kConfigFile) && std::filesystem::is_regular_file(folder, ignored))
    near.insert(folder.parent_path().string());
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored))
    if (is_listed(entry.path() / kConfigFile)) near.insert(entry.path().string());
  refuse("{}: has no {}; an adapter is a folder that PEFT saved{}", folder.string(), kConfigFile,
         near.empty() ? "" : ", such as " + printable(*near.begin()));
}

}  // namespace

std::map<std::string, LoraSetting> read_lora_settings(const std::filesystem::path& folder,
                                                      const std::vector<std::string>& modules) {
  constexpr int kPeftDefault = 8;  // of both rank and alpha
  const std::filesystem::path file = folder / kConfigFile;
  if (!is_listed(file)) refuse_folder(folder);
  const JsonValue json = JsonValue::read(file);
  refuse_other_computations(json);

  const PerModule ranks(file, json, "r", "rank_pattern"), alphas(file, json, "lora_alpha", "alpha_pattern");
  const bool is_stabilized = json["use_rslora"].boolean_or(false);
  std::map<std::string, LoraSetting> settings;
  for (const std::string& module : modules) {
    const JsonValue &stated_rank = ranks.of(module), &stated_alpha = alphas.of(module);
    const int rank = stated_rank ? static_cast<int>(stated_rank.integer(1, kMaxLoraRank)) : kPeftDefault;
    const double alpha = stated_alpha ? stated_alpha.number() : kPeftDefault;
    const double scale = alpha / (is_stabilized ? std::sqrt(rank) : rank);
    const char* left_out_by = key_that_leaves_out(json, module);
    settings[module] = {rank, static_cast<float>(scale), left_out_by,
                        !left_out_by && lists_its_modules(json)};
  }
  return settings;
}

}  // namespace vdcores
