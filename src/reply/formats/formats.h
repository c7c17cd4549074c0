#pragma once

#include "reply/format.h"

namespace vdcores::reply {

const Format& gemma();
const Format& harmony();
const Format& hermes();
const Format& llama();
const Format& mistral();
const Format& mistral_list();
const Format& mistral_with_ids();
const Format& phi();
const Format& qwen_xml();

/// Reads a JSON object or array.
Step<> read_container(Reader& reader, Sink sink);
/// Reads the arguments of a call of `function`, as a JSON object.
Step<> read_json_arguments(Reader& reader, const Function& function);
/// Reads a JSON object with a function's name and its arguments, in either order.
Step<> read_json_call(Reader& reader);
/// Reads a list of those, from after its opening bracket.
Step<> read_json_calls(Reader& reader);

}  // namespace vdcores::reply
