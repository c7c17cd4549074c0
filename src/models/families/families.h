#pragma once

#include "checkpoint/json_value.h"
#include "vdcores/family.h"

namespace vdcores::graph {

Family gemma3();
Family gemma4();
Family gemma4_unified();
Family gpt_oss();
Family llama();
Family ministral3();
Family mistral();
Family mixtral();
Family phi3();
Family qwen2();
Family qwen3();
Family qwen3_5();
Family qwen3_5_moe();
Family qwen3_moe();

/// The family for a config.json: the plugin's, a registered one, or one that is built in.
std::shared_ptr<const Family> family_of(const JsonValue& config);

/// `sliding_windows` for a family in which transformers gives the window to every layer.
std::vector<int> uniform_windows(const Config& config, bool enabled = true);

}  // namespace vdcores::graph
