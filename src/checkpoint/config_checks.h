// What transformers reads from the configuration of any family.
#pragma once

#include "checkpoint/json_value.h"

namespace vdcores {

/// Throws `InputError` for a key of `config.json` that makes the model other than the plain causal language
/// model that its `model_type` names.
void refuse_unless_plain_causal_model(const JsonValue& json, bool is_multimodal);

}  // namespace vdcores
