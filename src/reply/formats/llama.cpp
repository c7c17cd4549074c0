// Llama 3: a bare `{"name": "f", "parameters": {...}}`.

#include "reply/formats/formats.h"

namespace vdcores::reply {
namespace {

struct Llama : Format {
  Llama() {
    openers = {R"({"name")", R"({"type")"};
    separator = "; ";
  }

  Step<> read_calls(Reader& reader) const override { return read_json_call(reader); }

  // It is cut where an answer in JSON is, or the lexer would take it for that.
  std::string call_rule(Rules& rules, const std::string& name, const std::string& arguments) const override {
    const std::string head = rules.literal(R"("name": )" + in_quotes(name) + R"(, "parameters":)");
    return R"("{" )" + head + R"( " " )" + arguments + R"( "}")";
  }

  // A call is told from text by its first character.
  std::string free_rule(Rules& rules, const std::string& calls) const override {
    return rules.terminal("/([^{]" + kAnyText + ")?/") + (calls.empty() ? "" : " | " + calls);
  }
};

}  // namespace

const Format& llama() {
  static const Llama kFormat;
  return kFormat;
}

}  // namespace vdcores::reply
