// Gemma 4: `<|tool_call>call:f{key:<|"|>text<|"|>,n:1}<tool_call|>`. That is JSON with bare keys, and a token
// for its quote.

#include <algorithm>
#include <cctype>

#include "reply/formats/formats.h"
#include "reply/schemas.h"

namespace vdcores::reply {
namespace {

const std::string kQuote = R"(<|"|>)", kCallEnd = "<tool_call|>";
const Strings kMarks = {kQuote, kCallEnd, "{", "}", "[", "]", ",", ":"};

/// Keys come in the alphabet's order, as the template shows them.
bool comes_before(const std::string& one, const std::string& other) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  return std::ranges::lexicographical_compare(one, other, {}, lower, lower);
}

std::string constant_rule(Rules& rules, const Json& value) {
  Json::Members members = value.members();
  std::ranges::sort(members, comes_before, &Json::Members::value_type::first);
  Strings parts;
  for (const auto& [key, member] : members)
    parts.push_back(in_quotes(key + ":") + " " + constant_rule(rules, member));
  for (const Json& item : value.items()) parts.push_back(constant_rule(rules, item));
  if (value.kind() == Json::kObject) return R"("{" )" + joined(parts, R"( "," )") + R"( "}")";
  if (value.kind() == Json::kArray) return R"("[" )" + joined(parts, R"( "," )") + R"( "]")";
  return rules.literal(value.kind() == Json::kString ? kQuote + value.text() + kQuote : value.text());
}

std::string gemma_value_rule(Rules& rules, const Json& schema, const Json& root);

std::string items_rule(Rules& rules, const Json& schema, const Json& root) {
  refuse_keywords(schema, {"prefixItems", "uniqueItems", "contains"});
  const long fewest = count_of(schema, "minItems", 0), most = count_of(schema, "maxItems", -1);
  if (most == 0) return "";
  const std::string item = gemma_value_rule(rules, schema["items"], root);
  const std::string times =
      std::to_string(std::max(fewest - 1, 0L)) + "," + (most < 0 ? "" : std::to_string(most - 1));
  const std::string more = most == 1 ? "" : R"( ("," )" + item + "){" + times + "}";
  return "(" + item + more + (fewest == 0 ? ")?" : ")");
}

std::string members_rule(Rules& rules, const Json& schema, const Json& root) {
  refuse_keywords(schema, {"patternProperties", "minProperties", "maxProperties", "dependentRequired"});
  std::vector<Property> members = properties(schema);
  if (const Json others = schema["additionalProperties"]; members.empty() && !others.is_false()) {
    const std::string member = rules.rule(R"(/[\w.-]+/ ":" )" + gemma_value_rule(rules, others, root));
    return "(" + member + R"( ("," )" + member + ")*)?";
  }
  std::ranges::sort(members, comes_before, &Property::name);
  std::string written;  // a rule for the members so far, if there is at least one
  bool may_be_empty = true;
  for (const auto& [key, value, is_required] : members) {
    const std::string member = rules.rule(in_quotes(key + ":") + " " + gemma_value_rule(rules, value, root));
    Strings options;
    if (!written.empty()) options.push_back(written + R"( ("," )" + member + (is_required ? ")" : ")?"));
    if (may_be_empty) options.push_back(member);
    written = rules.rule(joined(options, " | "));
    may_be_empty &= !is_required;
  }
  return !written.empty() && may_be_empty ? written + "?" : written;
}

std::string branch_rule(Rules& rules, const Json& branch, const Json& root) {
  if (branch["const"]) return constant_rule(rules, branch["const"]);
  const std::string quote = rules.literal(kQuote);
  switch (kind_of(branch)) {
    case Json::kString: return quote + " " + rules.terminal(string_terminal(branch, kQuote)) + " " + quote;
    case Json::kArray: return R"("[" )" + items_rule(rules, branch, root) + R"( "]")";
    case Json::kObject: return R"("{" )" + members_rule(rules, branch, root) + R"( "}")";
    default: return rules.rule(json_rule(branch));
  }
}

std::string gemma_value_rule(Rules& rules, const Json& schema, const Json& root) {
  return rules.recursive("value " + schema.dump(), [&] {
    Strings options;
    for (const Json& branch : branches(schema, root)) options.push_back(branch_rule(rules, branch, root));
    if (options.empty()) throw Unenforceable("a parameter that can have no value");
    return joined(options, " | ");
  });
}

std::string gemma_opening(const std::string& name) { return "call:" + name + "{"; }

struct Gemma : Format {
  Gemma() {
    think_open = "<|channel>thought";
    think_close = "<channel|>";
    openers = {"<|tool_call>"};
    tags = {"<|channel>", "<channel|>", "<|tool_call>", kCallEnd, kQuote};
    ends = {"<turn|>", "<|tool_response>"};
    separator = after_words = "";
  }

  Step<> read_calls(Reader& reader) const override {
    co_await reader.expect("<|tool_call>");
    const Function* function = co_await reader.expect_function(gemma_opening);
    reader.begin_call(*function);
    reader.add_arguments("{");
    for (int depth = 1; depth != 0;) {
      std::string letters;
      const std::string mark = co_await reader.through(kMarks, appending_to(letters));
      if (mark == kCallEnd) throw MalformedCall();
      const std::string word(trimmed(letters));
      reader.add_arguments(mark == ":" && !word.empty() ? in_quotes(word) : word == "None" ? "null" : word);
      if (mark == kQuote) {
        co_await reader.string_argument(Strings(1, kQuote));
      } else {
        reader.add_arguments(mark == "," || mark == ":" ? mark + " " : mark);
        depth += (mark == "{" || mark == "[" ? 1 : 0) - (mark == "}" || mark == "]" ? 1 : 0);
      }
    }
    reader.end_call();
    co_await reader.close(kCallEnd);
  }

  std::string call_rule(Rules& rules, const std::string& name, const std::string& arguments) const override {
    return rules.literal("<|tool_call>call:" + name) + " " + arguments + " " + rules.literal(kCallEnd);
  }

  std::string arguments_rule(Rules& rules, const Json& schema) const override {
    return gemma_value_rule(rules, schema, schema);
  }
};

}  // namespace

const Format& gemma() {
  static const Gemma kFormat;
  return kFormat;
}

}  // namespace vdcores::reply
