#include "checkpoint/adapter_config.h"

#include <algorithm>
#include <cmath>
#include <optional>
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
  if (const JsonValue task = json["task_type"];
      task && std::set<std::string>{"SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"}.contains(task.string()))
    task.reject("such an adapter is for another head than a language model's");
  if (json["bias"] && json["bias"].string() != "none")
    json["bias"].reject("an adapter cannot replace the base model's biases");

  if (const JsonValue init = json["init_lora_weights"]; init.is_string()) {
    if (!std::set<std::string>{"eva", "gaussian", "mica", "nora", "orthogonal"}.contains(init.string()))
      init.reject(
          "that method may change the base weights; convert the adapter to plain LoRA when saving it");
  }
}

#ifdef __GLIBCXX__  // its usual matcher backtracks, and takes hours over a name with "(.*)*x"
constexpr auto kSyntax = std::regex::ECMAScript | std::regex_constants::__polynomial;
#else
constexpr auto kSyntax = std::regex::ECMAScript;
#endif

/// One of Python's regular expressions, as far as std::regex reads it alike. `place` is blamed if it does
/// not.
std::regex pattern_of(const JsonValue& place, const std::string& text) {
  constexpr size_t kLongest = 2048;  // std::regex recurses
  if (text.size() > kLongest) place.reject("its regular expression is too long for a module's name");
  if (std::regex_search(text, std::regex(R"(\\[AZzaNU])")))  // std::regex would take them for letters
    place.reject("its regular expression has an escape that only Python knows; write ^ and $ for the ends");
  try {
    return std::regex(text, kSyntax);
  } catch (const std::regex_error&) {
    place.reject(
        "its regular expression cannot be read; flags, named groups, back-references and lookbehind are not "
        "supported");
  }
}

/// A setting and its exceptions, whose keys are regular expressions for the end of a module's name. The
/// first in the file that matches wins.
class PerModule {
 public:
  PerModule(const std::filesystem::path& file, const JsonValue& json, const char* usual,
            const char* exceptions)
      : usual_(json[usual]) {
    if (!json[exceptions] || json[exceptions].members().empty()) return;
    for (const std::string& key : keys_as_written(file, exceptions)) {
      const JsonValue value = json[exceptions][key];
      exceptions_.emplace_back(pattern_of(value, "(.*\\.)?(" + key + ")"), value);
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

std::vector<JsonValue> one_or_many(const JsonValue& value) {
  if (!value) return {};
  return value.is_list() ? value.items() : std::vector{value};
}

/// A regular expression for whole names, or a list of the names' ends.
class ModuleSet {
 public:
  explicit ModuleSet(std::set<std::string> ends) : ends_(std::move(ends)) {}
  explicit ModuleSet(const JsonValue& stated) {
    if (stated.is_string()) {
      pattern_ = pattern_of(stated, is_all_linear(stated) ? ".*" : stated.string());
    } else if (stated) {
      for (const JsonValue& end : stated.items()) ends_.insert(end.string());
    }
  }

  bool contains(const std::string& module) const {
    if (pattern_) return std::regex_match(module, *pattern_);
    for (size_t dot = module.find('.'); dot != std::string::npos; dot = module.find('.', dot + 1))
      if (ends_.contains(module.substr(dot + 1))) return true;
    return ends_.contains(module);
  }
  /// Whether a module that it contains is named only by its end.
  bool names_loosely(const std::string& module) const { return !pattern_ && !ends_.contains(module); }

 private:
  static bool is_all_linear(const JsonValue& stated) {
    return std::regex_match(stated.string(), std::regex("all-linear", std::regex::icase));
  }

  std::set<std::string> ends_;
  std::optional<std::regex> pattern_;
};

/// The modules into which PEFT puts an adapter.
class Targets {
 public:
  explicit Targets(const JsonValue& json)
      : included_(json["target_modules"] ? ModuleSet(json["target_modules"])
                                         : ModuleSet(std::set<std::string>{"q_proj", "v_proj"})),
        excluded_(json["exclude_modules"]) {
    for (const JsonValue& layer : one_or_many(json["layers_to_transform"])) layers_.insert(layer.number());
    for (const JsonValue& name : one_or_many(json["layers_pattern"]))
      if (!name.string().empty())
        layer_lists_.push_back(pattern_of(name, R"(^(?:.*?\.)?)" + name.string() + R"(\.\d+\.)"));
  }

  const char* key_that_leaves_out(const std::string& module) const {
    if (excluded_.contains(module)) return "exclude_modules";
    if (!included_.contains(module)) return "target_modules";
    if (layers_.empty() || !included_.names_loosely(module)) return nullptr;
    const auto holds_module = [&](const std::regex& list) { return std::regex_search(module, list); };
    if (!layer_lists_.empty() && std::ranges::none_of(layer_lists_, holds_module)) return "layers_pattern";
    return layers_.contains(layer_of(module)) ? nullptr : "layers_to_transform";
  }

 private:
  ModuleSet included_, excluded_;
  std::set<double> layers_;
  std::vector<std::regex> layer_lists_;
};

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
  const Targets targets(json);
  const JsonValue init = json["init_lora_weights"];
  const bool may_prune = init.is_string() && init.string() == "eva";  // it drops modules that are still named
  std::map<std::string, LoraSetting> settings;
  for (const std::string& module : modules) {
    const JsonValue &stated_rank = ranks.of(module), &stated_alpha = alphas.of(module);
    const int rank = stated_rank ? static_cast<int>(stated_rank.integer(1, kMaxLoraRank)) : kPeftDefault;
    const double alpha = stated_alpha ? stated_alpha.number() : kPeftDefault;
    const double scale = alpha / (is_stabilized ? std::sqrt(rank) : rank);
    const char* left_out_by = targets.key_that_leaves_out(module);
    settings[module] = {rank, static_cast<float>(scale), left_out_by, !left_out_by && !may_prune};
  }
  return settings;
}

int layer_of(const std::string& module) {
  static const std::regex kNumber(R"((?:^|\.)(\d{1,9})\.)");
  std::smatch match;
  return std::regex_search(module, match, kNumber) ? std::stoi(match[1]) : -1;
}

}  // namespace vdcores
