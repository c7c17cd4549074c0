#pragma once

#include "checkpoint/json_value.h"
#include "vdcores/family.h"

namespace vdcores::graph {

Family llama();
Family mistral();
Family qwen2();
Family qwen3();

/// The family for a config.json: the plugin's, a registered one, or one that is built in.
std::shared_ptr<const Family> family_of(const JsonValue& config);

}  // namespace vdcores::graph
