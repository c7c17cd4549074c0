// Qwen3.5 and Qwen3-Coder: `<tool_call><function=f><parameter=key>value</parameter></function></tool_call>`.
// Strings are not quoted, so only the tool's schema tells the number 1 from the text "1".

#include <set>

#include "reply/formats/formats.h"
#include "reply/schemas.h"

namespace vdcores::reply {
namespace {

using Kinds = std::set<Json::Kind>;

const std::string kEnd = "</parameter>";
const Strings kEnds = {"\n" + kEnd, kEnd};
const Strings kNulls = {"null\n" + kEnd, "null" + kEnd, "None\n" + kEnd, "None" + kEnd};
const Strings kBrackets = {"{", "["};
// The template writes Python's words for JSON's.
const std::map<std::string, std::string> kJsonWords = {
    {"True", "true"}, {"False", "false"}, {"None", "null"}};

Kinds kinds_of(const Json& parameters, const std::string& key) {
  std::vector<Json> options;
  try {
    Json schema;
    for (const Json& branch : branches(parameters, parameters))
      if (!schema) schema = branch["properties"][key];
    const Json others = parameters["additionalProperties"];
    options = branches(schema || others.is_false() ? schema : others, parameters);
  } catch (const Unenforceable&) {
    options = branches({}, {});
  }
  Kinds kinds;
  for (const Json& branch : options) kinds.insert(kind_of(branch));
  return kinds;
}

std::string as_json(const std::string& text, const Kinds& kinds) {
  std::string value(trimmed(text));
  if (kJsonWords.contains(value)) value = kJsonWords.at(value);
  JsonStream stream;
  stream.push(value);
  const Json::Kind kind = stream.finish();
  const bool is_wanted = !kinds.contains(Json::kString) || (kind != Json::kString && kinds.contains(kind));
  return kind != Json::kAbsent && is_wanted ? value : in_quotes(text);
}

Step<> read_value(Reader& reader, Kinds kinds) {
  std::string null, bracket, text;
  if (kinds.erase(Json::kNull) != 0) null = co_await reader.peek(kNulls);
  if (!kinds.contains(Json::kString)) bracket = co_await reader.peek(kBrackets);
  if (!null.empty()) {
    co_await reader.expect(null);
    reader.add_arguments("null");
  } else if (kinds.size() == 1 && kinds.contains(Json::kString)) {
    co_await reader.string_argument(kEnds);
  } else if (!bracket.empty()) {
    co_await read_container(reader, reader.arguments_sink());
    co_await reader.expect(kEnd);
  } else {
    co_await reader.through(kEnds, appending_to(text));
    reader.add_arguments(as_json(text, kinds));
  }
}

/// Of a constant string, a boolean or null.
Strings spellings(const Json& branch) {
  const Json constant = branch["const"];
  if (constant.kind() == Json::kString) return {constant.text()};
  Strings words;
  for (const auto& [python, json] : kJsonWords) {
    if (constant ? constant.text() == json : (json == "null") == (kind_of(branch) == Json::kNull))
      words.insert(words.end(), {python, json});
  }
  return words;
}

/// From the line end before a value to the one after its tag.
std::string value_rule(Rules& rules, const Json& schema, const Json& root) {
  const std::string end = "\n" + kEnd + "\n";
  Strings options;
  for (Json branch : branches(schema, root)) {
    const Json::Kind kind = kind_of(branch);
    if (branch["type"].is_string("string")) {  // one terminal, or the text would swallow the tag's start
      options.push_back(rules.terminal("(" + string_terminal(branch, kEnd) + ") " + in_quotes(end)));
    } else if (kind == Json::kString || kind == Json::kBoolean || kind == Json::kNull) {
      for (const std::string& word : spellings(branch)) options.push_back(in_quotes(word + end));
    } else {
      const bool refers = branch.dump().find("$ref") != std::string::npos;
      for (const char* key : {"$defs", "definitions"})
        if (refers && root[key]) branch = branch.with(key, root[key]);
      options.push_back(rules.rule(json_rule(branch)) + " " + in_quotes(end));
    }
  }
  if (options.empty()) throw Unenforceable("a parameter that can have no value");
  return R"("\n" )" + rules.rule(joined(options, " | "));
}

std::string spelled(const std::string& name) { return "<function=" + name + ">"; }

struct QwenXml : Format {
  Step<> read_calls(Reader& reader) const override {
    co_await reader.expect("<tool_call>");
    const Function* function = co_await reader.expect_function(spelled);
    reader.begin_call(*function);
    reader.add_arguments("{");
    for (const char* comma = "";; comma = ", ") {
      const std::string tag = co_await reader.expect("<parameter=", "</function>");
      if (tag == "</function>") break;
      std::string key;
      co_await reader.through(Strings(1, ">"), appending_to(key));
      reader.add_arguments(comma + in_quotes(key) + ": ");
      co_await reader.accept("\n", false);
      co_await read_value(reader, kinds_of(function->parameters, key));
    }
    reader.add_arguments("}");
    reader.end_call();
    co_await reader.close("</tool_call>");
  }

  std::string call_rule(Rules& rules, const std::string& name, const std::string& arguments) const override {
    return rules.literal("<tool_call>\n" + spelled(name) + "\n") + " " + arguments + " " +
           rules.literal("</function>\n</tool_call>");
  }

  // Without the last part, a line end would force another call.
  std::string calls_rule(Rules& rules, const std::string& call, bool parallel) const override {
    return Format::calls_rule(rules, call, parallel) + R"( "\n"?)";
  }

  std::string arguments_rule(Rules& rules, const Json& schema) const override {
    Strings options;
    for (const Json& branch : branches(schema, schema)) {
      refuse_keywords(branch, {"const", "patternProperties", "minProperties", "dependentRequired"});
      Strings members;
      for (const auto& [key, value, is_required] : properties(branch)) {
        const std::string member =
            in_quotes("<parameter=" + key + ">") + " " + value_rule(rules, value, schema);
        members.push_back(is_required ? member : "(" + member + ")?");
      }
      if (const Json others = branch["additionalProperties"]; members.empty() && !others.is_false())
        members.push_back(R"(("<parameter=" /[^>\n]+>/ )" + value_rule(rules, others, schema) + ")*");
      options.push_back(members.empty() ? R"("")" : joined(members, " "));
    }
    return rules.rule(joined(options, " | "));
  }
};

}  // namespace

const Format& qwen_xml() {
  static const QwenXml kFormat;
  return kFormat;
}

}  // namespace vdcores::reply
