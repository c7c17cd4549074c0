#include "checkpoint/config_checks.h"

#include <cctype>

namespace vdcores {
namespace {

/// The form in which "GptOss" and "gpt_oss" are equal.
std::string letters_and_digits(std::string_view name) {
  std::string plain;
  for (const unsigned char letter : name)
    if (std::isalnum(letter) != 0) plain += static_cast<char>(std::tolower(letter));
  return plain;
}

std::vector<JsonValue> items_or_none(const JsonValue& list) {
  return list ? list.items() : std::vector<JsonValue>{};
}

// Such a checkpoint often keeps the `model_type` of the family whose code it changed. One that only ships a
// copy of its family's class is run by transformers' own code too.
void refuse_custom_code(const JsonValue& json) {
  const JsonValue auto_map = json["auto_map"];
  if (!auto_map["AutoConfig"] && !auto_map["AutoModel"] && !auto_map["AutoModelForCausalLM"]) return;
  std::vector<JsonValue> classes = items_or_none(json["architectures"]);
  if (auto_map["AutoModelForCausalLM"]) classes.push_back(auto_map["AutoModelForCausalLM"]);
  const std::string own_class = letters_and_digits(json["model_type"].string() + "ForCausalLM");
  for (const JsonValue& stated : classes) {
    const std::string path = stated.string();
    if (letters_and_digits(path.substr(path.rfind('.') + 1)) != own_class)
      stated.reject("that class is the checkpoint's own code (auto_map), which cannot be run");
  }
}

}  // namespace

void refuse_unless_plain_causal_model(const JsonValue& json, bool is_multimodal) {
  constexpr auto kOnlyCausal = "only causal language models are supported";
  for (const JsonValue& architecture : items_or_none(json["architectures"]))
    if (!architecture.string().ends_with("ForCausalLM") &&
        !(is_multimodal && architecture.string().ends_with("ForConditionalGeneration")))
      architecture.reject(kOnlyCausal);
  if (!json["is_causal"].boolean_or(true)) json["is_causal"].reject(kOnlyCausal);
  if (json["is_encoder_decoder"].boolean_or(false)) json["is_encoder_decoder"].reject(kOnlyCausal);
  refuse_custom_code(json);

  if (const JsonValue files = json["configuration_files"]; !items_or_none(files).empty())
    files.reject("only config.json is read; put the one that you mean in its place");
}

}  // namespace vdcores
