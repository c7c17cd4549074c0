// Qwen 2.5 and 3, and Hermes: `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`.

#include "reply/formats/formats.h"

namespace vdcores::reply {
namespace {

struct Hermes : Format {
  Step<> read_calls(Reader& reader) const override {
    co_await reader.expect("<tool_call>");
    co_await read_json_call(reader);
    co_await reader.close("</tool_call>");
  }

  std::string call_rule(Rules& rules, const std::string& name, const std::string& arguments) const override {
    return rules.literal("<tool_call>\n{\"name\": " + in_quotes(name) + ", \"arguments\": ") + " " +
           arguments + " " + rules.literal("}\n</tool_call>");
  }
};

}  // namespace

const Format& hermes() {
  static const Hermes kFormat;
  return kFormat;
}

}  // namespace vdcores::reply
