#include "reply/format.h"

#include "base/require.h"
#include "reply/formats/formats.h"
#include "reply/lark.h"
#include "reply/schemas.h"

namespace vdcores::reply {
namespace {

Json held_to_grammar(const Function& function) {
  std::string pattern = function.grammar["definition"].text();
  try {
    if (function.grammar["syntax"].is_string("lark")) pattern = lark_pattern(pattern);
  } catch (const InputError& cause) {
    refuse("the grammar of {} cannot be enforced: {}", in_quotes(function.name), cause.what());
  }
  const Json text =
      Json::object({{"type", Json::string("string")}, {"pattern", Json::string("^(?:" + pattern + ")$")}});
  return function.parameters.with("properties", Json::object({{"input", text}}));
}

Json schema_of(const Function& function) {
  Json schema = function.grammar.is_set() ? held_to_grammar(function) : function.parameters;
  if (!schema["type"]) schema = schema.with("type", Json::string("object"));
  bool declares = schema["properties"].is_set();
  for (const char* key : {"$ref", "allOf", "anyOf", "oneOf", "required", "additionalProperties"})
    declares |= static_cast<bool>(schema[key]);
  if (!declares && (function.is_strict || !function.parameters.is_set()))
    schema = schema.with("additionalProperties", Json::boolean(false));
  return function.is_strict ? closed(schema) : schema;
}

std::string arguments_rule(Rules& rules, const Format& format, const Function& function,
                           const GrammarOptions& options) {
  try {
    Rules own = rules.fork();
    std::string rule = format.arguments_rule(own, schema_of(function));
    if (function.is_strict || options.compiles(own.grammar(rule))) {
      rules.adopt(own);
      return rule;
    }
  } catch (const Unenforceable& cause) {
    require(!function.is_strict, "the schema of {} cannot be enforced: {}", in_quotes(function.name),
            cause.what());
  }
  return format.arguments_rule(rules, Json::object().with("type", Json::string("object")));
}

}  // namespace

Step<> Format::read_reply(Reader& reader) const {
  const Expected& expected = reader.expected();
  bool opens_thinking = false;
  if (expected.starts_thinking) reader.begin_thinking();
  if (expected.may_think) opens_thinking = co_await reader.accept(think_open);
  if (opens_thinking || expected.starts_thinking) {
    reader.begin_thinking();
    if (!expected.continues) co_await reader.skip_line_ends();
    const std::string end = co_await reader.prose(Piece::kReasoning, Strings(1, think_close));
    if (end.empty()) co_return;
    reader.drop_space();
    reader.take(end.size());
    co_await reader.skip_line_ends();
  }
  Strings watched = expected.functions.empty() ? Strings() : openers;
  if (expected.constrained) {  // an answer in JSON may hold anything
    const std::string opener = co_await reader.peek(watched);
    if (opener.empty()) watched.clear();
  }
  const std::function<Step<>()> read = [&] { return read_calls(reader); };
  while (true) {
    const std::string opener = co_await reader.prose(Piece::kContent, watched);
    if (opener.empty()) co_return;
    const bool is_call = co_await reader.calls(read);
    if (is_call) {
      co_await reader.skip(std::string(trimmed(separator)));
      co_await reader.skip_line_ends();
    } else if (expected.constrained) {
      watched.clear();
    }
  }
}

std::string Format::reply_rule(Rules& rules, const Expected& expected, const PartRules& parts) const {
  const std::string thought =
      rules.text_before(think_close) + " " + rules.literal(think_close) + R"( /\n{1,2}/?)";
  std::string start = expected.may_think ? "(" + rules.literal(think_open) + " " + thought + ")?" : "";
  if (expected.starts_thinking) start = thought;
  if (parts.must_call) return start + " " + parts.calls;
  if (parts.answer.empty()) return start + " (" + free_rule(rules, parts.calls) + ")";
  return start + " (" + parts.answer + (parts.calls.empty() ? "" : " | " + parts.calls) + ")";
}

std::string Format::free_rule(Rules& rules, const std::string& calls) const {
  if (calls.empty()) return rules.terminal(text_without(openers));
  return rules.text_before(openers.front()) + " " + calls + "?";
}

std::string Format::calls_rule(Rules& rules, const std::string& call, bool parallel) const {
  return parallel ? call + " (" + rules.literal(separator) + " " + call + ")*" : call;
}

std::string Format::arguments_rule(Rules& rules, const Json& schema) const {
  return rules.rule(json_rule(schema));
}

std::string Format::calls_as_text(const Strings& calls) const {
  return "<tool_call>\n" + joined(calls, "\n</tool_call>\n<tool_call>\n") + "\n</tool_call>";
}

const Format& format_of(std::string_view chat_template) {
  // A template that holds the text writes the format. The first match decides.
  static const std::vector<std::pair<const char*, const Format*>> kBySign = {
      {"<|channel|>", &harmony()},        {"<|tool_call>", &gemma()},
      {"[CALL_ID]", &mistral_with_ids()}, {"[ARGS]", &mistral()},
      {"[TOOL_CALLS]", &mistral_list()},  {"<parameter=", &qwen_xml()},
      {"<tool_call>", &hermes()},         {"<|/tool|>", &phi()},
      {"\"parameters\"", &llama()}};
  for (const auto& [sign, format] : kBySign)
    if (chat_template.find(sign) != chat_template.npos) return *format;
  return hermes();
}

std::string reply_grammar(const Expected& expected, const GrammarOptions& options) {
  const Format& format = *expected.format;
  Rules rules(options.tags);
  Strings calls;
  for (const Function& function : expected.functions)
    calls.push_back(format.call_rule(rules, function.name, arguments_rule(rules, format, function, options)));
  PartRules parts{.must_call = options.must_call};
  if (!calls.empty())
    parts.calls = rules.rule(format.calls_rule(rules, rules.rule(joined(calls, " | ")), options.parallel));
  if (!options.answer.empty()) parts.answer = rules.rule(options.answer);
  return rules.grammar(format.reply_rule(rules, expected, parts));
}

}  // namespace vdcores::reply
