#include "models/families/families.h"

#include <map>

namespace vdcores {

Value hidden_states(const Scope& root, const ModelConfig& config) {
  // Qwen2's biases and Mistral's window are in the configuration, and Llama's graph reads both.
  static const std::map<std::string, Value (*)(const Scope&, const ModelConfig&)> kFamilies = {
      {"llama", llama}, {"mistral", llama}, {"qwen2", llama}, {"qwen3", qwen3}};
  const auto family = kFamilies.find(config.family);
  require(family != kFamilies.end(), "there is no graph for the model family '{}'", config.family);
  return family->second(root, config);
}

Value language_head(const Scope& root, const ModelConfig& config, Value hidden) {
  return root.linear(hidden, {{config.tied_embeddings ? "model.embed_tokens" : "lm_head", config.vocab}},
                     {.norm = root.rms("model.norm")});
}

}  // namespace vdcores
