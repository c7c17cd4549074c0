// Mistral: `[TOOL_CALLS]f[ARGS]{...}`, or in older models `[TOOL_CALLS]` and a JSON list of calls.

#include "reply/formats/formats.h"

namespace vdcores::reply {
namespace {

const std::string kId = "/[a-zA-Z0-9]{9}/";

std::string mistral_opening(const std::string& name) { return name + "["; }

class Mistral : public Format {
 public:
  explicit Mistral(bool writes_ids) : writes_ids_(writes_ids) {
    think_open = "[THINK]";
    think_close = "[/THINK]";
    openers = {"[TOOL_CALLS]"};
    tags = {"[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"};
    separator = after_words = "";
  }

  Step<> read_calls(Reader& reader) const override {
    co_await reader.expect("[TOOL_CALLS]");
    const bool is_list = co_await reader.accept("[");
    if (is_list) {
      co_await read_json_calls(reader);
      co_return;
    }
    const Function* function = co_await reader.expect_function(mistral_opening);
    const std::string tag = co_await reader.expect("ARGS]", "CALL_ID]");
    std::string id;
    if (tag == "CALL_ID]") co_await reader.through(Strings(1, "[ARGS]"), appending_to(id));
    co_await read_json_arguments(reader, *function);
  }

  std::string call_rule(Rules& rules, const std::string& name, const std::string& arguments) const override {
    const std::string id = writes_ids_ ? " (" + rules.literal("[CALL_ID]") + " " + kId + ")? " : " ";
    return rules.literal("[TOOL_CALLS]" + name) + id + rules.literal("[ARGS]") + " " + arguments;
  }

 private:
  bool writes_ids_;
};

struct MistralList : Mistral {
  MistralList() : Mistral(true) { separator = ", "; }

  std::string call_rule(Rules& rules, const std::string& name, const std::string& arguments) const override {
    const std::string head = rules.literal(R"({"name": )" + in_quotes(name) + R"(, "arguments": )");
    const std::string id = rules.terminal(in_quotes(R"(, "id": ")") + " " + kId + " " + in_quotes("\""));
    return head + " " + arguments + " " + id + R"(? "}")";
  }

  std::string calls_rule(Rules& rules, const std::string& call, bool parallel) const override {
    return rules.literal("[TOOL_CALLS]") + R"( " "? "[" )" + Mistral::calls_rule(rules, call, parallel) +
           R"( "]")";
  }
};

}  // namespace

const Format& mistral() {
  static const Mistral kFormat(false);
  return kFormat;
}

const Format& mistral_with_ids() {
  static const Mistral kFormat(true);
  return kFormat;
}

const Format& mistral_list() {
  static const MistralList kFormat;
  return kFormat;
}

}  // namespace vdcores::reply
