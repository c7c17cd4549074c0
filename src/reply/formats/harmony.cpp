// gpt-oss: messages such as `<|channel|>commentary to=functions.f<|message|>{...}<|call|>`. A header names
// the channel and any recipient, in either order. The `analysis` channel is the thinking.

#include "reply/formats/formats.h"

namespace vdcores::reply {
namespace {

const std::string kRecipient = "to=functions.";
const Strings kHeaderStarts = {"<|start|>", "<|channel|>", kRecipient};
const Strings kMessageEnds = {"<|end|>", "<|start|>"};

const Function* recipient_of(std::string_view header, const Expected& expected) {
  const size_t at = header.find(kRecipient);
  if (at == header.npos) return nullptr;
  header.remove_prefix(at + kRecipient.size());
  for (const Function& function : expected.functions)
    if (function.name == header.substr(0, header.find_first_of("< \t\n"))) return &function;
  return nullptr;
}

struct Harmony : Format {
  Harmony() {
    tags = {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"};
    ends = {"<|return|>", "<|call|>"};
    efforts = {"low", "medium", "high"};
    openers = {"<|start|>"};
    before_words = "<|start|>assistant<|channel|>commentary<|message|>";
    after_words = "<|end|>";
    always_may_think = true;
  }

  // The template adds these to text without converting them.
  Json for_template(const Json& function) const override {
    const Json parameters = function["parameters"];
    Json::Members properties = parameters["properties"].members();
    for (auto& [name, property] : properties) {
      const Json value = property["default"];
      if (value && value.kind() != Json::kString && (property["enum"] || property["oneOf"]))
        property = property.with("default", Json::string(value.dump()));
    }
    Json described =
        function["description"].is_set() ? function : function.with("description", Json::string(""));
    if (properties.empty()) return described;
    return described.with("parameters", parameters.with("properties", Json::object(std::move(properties))));
  }

  // Where there are functions, a grammar keeps the next message out of the `analysis` channel.
  std::string end_of_thinking(const Expected& expected) const override {
    return expected.functions.empty() ? "<|end|><|start|>assistant<|channel|>final<|message|>" : "<|end|>";
  }

  Step<> read_reply(Reader& reader) const override {
    while (!reader.is_at_end()) co_await read_calls(reader);
  }

  // Reads one message, which may be a call.
  Step<> read_calls(Reader& reader) const override {
    std::string header;
    const std::string start = co_await reader.peek(kHeaderStarts);
    if (!start.empty()) {
      const std::string tag = co_await reader.until(Strings(1, "<|message|>"), appending_to(header));
      reader.take(tag.size());
    }
    if (const Function* function = recipient_of(header, reader.expected())) {
      const std::function<Step<>()> read = [&] { return read_json_arguments(reader, *function); };
      co_await reader.calls(read);
      co_await reader.skip_line_ends();
    }
    const auto kind = header.find("<|channel|>analysis") == header.npos ? Piece::kContent : Piece::kReasoning;
    const std::string end = co_await reader.prose(kind, kMessageEnds);
    reader.drop_space();
    if (end == "<|end|>") reader.take(end.size());
  }

  std::string call_rule(Rules& rules, const std::string& name, const std::string& arguments) const override {
    const std::string channel = rules.literal("<|channel|>commentary");
    const std::string recipient = rules.literal(" " + kRecipient + name);
    const std::string kind = R"((" " )" + rules.literal("<|constrain|>") + R"(? "json")?)";
    return "(" + channel + " " + recipient + " | " + recipient + " " + channel + ") " + kind + " " +
           rules.literal("<|message|>") + " " + arguments;
  }

  // The token after a call ends the reply.
  std::string calls_rule(Rules&, const std::string& call, bool) const override { return call; }

  std::string reply_rule(Rules& rules, const Expected& expected, const PartRules& parts) const override {
    const std::string text = rules.terminal(text_without(kMessageEnds));
    const std::string& content = parts.answer.empty() ? text : parts.answer;
    if (expected.continues) return content;
    const auto aside = [&](const std::string& channel) {
      return "(" + rules.literal("<|channel|>" + channel + "<|message|>") + " " + text + " " +
             rules.literal("<|end|><|start|>assistant") + ")? ";
    };
    Strings endings;
    if (!parts.calls.empty())
      endings.push_back((parts.must_call || !parts.answer.empty() ? "" : aside("commentary")) + parts.calls);
    if (!parts.must_call) endings.push_back(rules.literal("<|channel|>final<|message|>") + " " + content);
    return aside("analysis") + "(" + joined(endings, " | ") + ")";
  }
};

}  // namespace

const Format& harmony() {
  static const Harmony kFormat;
  return kFormat;
}

}  // namespace vdcores::reply
