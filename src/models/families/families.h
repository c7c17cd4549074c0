#pragma once

#include "checkpoint/json_value.h"
#include "vdcores/family.h"

namespace vdcores::graph {

Family llama();
Family mistral();
Family qwen2();
Family qwen3();

/// The family that is built in or registered for a config.json's `model_type`. Refuses an unknown one.
std::shared_ptr<const Family> family_of(const JsonValue& model_type);

}  // namespace vdcores::graph
