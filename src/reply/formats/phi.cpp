// Phi-4-mini: `<|tool_call|>[{"name": "f", "arguments": {...}}]<|/tool_call|>`. Its template shows no calls.

#include "reply/formats/formats.h"

namespace vdcores::reply {
namespace {

const std::string kPhiOpen = "<|tool_call|>", kPhiClose = "<|/tool_call|>";

struct Phi : Format {
  Phi() {
    openers = {kPhiOpen};
    tags = {think_open, think_close, kPhiOpen, kPhiClose};
    separator = ", ";
    has_tools_in_system_message = always_may_think = true;
  }

  Step<> read_calls(Reader& reader) const override {
    co_await reader.expect(kPhiOpen);
    co_await reader.expect("[");
    co_await read_json_calls(reader);
    co_await reader.close(kPhiClose);
  }

  std::string call_rule(Rules& rules, const std::string& name, const std::string& arguments) const override {
    return rules.literal(R"({"name": )" + in_quotes(name) + R"(, "arguments": )") + " " + arguments +
           R"( "}")";
  }

  std::string calls_rule(Rules& rules, const std::string& call, bool parallel) const override {
    return rules.literal(kPhiOpen + "[") + " " + Format::calls_rule(rules, call, parallel) + " " +
           rules.literal("]" + kPhiClose);
  }

  std::string calls_as_text(const Strings& calls) const override {
    return kPhiOpen + "[" + joined(calls, separator) + "]" + kPhiClose;
  }
};

}  // namespace

const Format& phi() {
  static const Phi kFormat;
  return kFormat;
}

}  // namespace vdcores::reply
