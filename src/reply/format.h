// How families of models write thinking and tool calls. A file in formats/ has the reader and the grammar of
// each.
#pragma once

#include "reply/reader.h"
#include "reply/rules.h"

namespace vdcores::reply {

/// The rules of a reply's parts. One that the reply cannot have is empty.
struct PartRules {
  std::string answer;  ///< of content that is constrained
  std::string calls;
  bool must_call = false;
};

/// By default a reply is optional thinking between two tags, and then content and calls.
class Format {
 public:
  virtual ~Format() = default;

  virtual Step<> read_reply(Reader& reader) const;
  /// Reads from an opener to the end of its call.
  virtual Step<> read_calls(Reader& reader) const = 0;

  virtual std::string reply_rule(Rules& rules, const Expected& expected, const PartRules& parts) const;
  /// Any text that is not a call, and then any calls.
  virtual std::string free_rule(Rules& rules, const std::string& calls) const;
  virtual std::string calls_rule(Rules& rules, const std::string& call, bool parallel) const;
  virtual std::string call_rule(Rules& rules, const std::string& name,
                                const std::string& arguments) const = 0;
  virtual std::string arguments_rule(Rules& rules, const Json& schema) const;

  /// What makes a model that is thinking go on to its answer.
  virtual std::string end_of_thinking(const Expected&) const { return think_close; }
  /// A function, changed where the template would fail at it.
  virtual Json for_template(const Json& function) const { return function; }
  /// For a template that shows no calls. Each is a JSON object with a name and arguments.
  virtual std::string calls_as_text(const Strings& calls) const;

  std::string think_open = "<think>", think_close = "</think>";
  Strings openers = {"<tool_call>"};  ///< what a call starts with
  /// Some checkpoints mark these as special, but a reply cannot be parsed without them.
  Strings tags = {"<think>", "</think>", "<tool_call>", "</tool_call>"};
  Strings ends;                   ///< tags that end a reply, which a checkpoint's list may lack
  Strings efforts;                ///< the levels that the model knows, where its template takes any word
  std::string separator = "\n";   ///< between calls
  bool always_may_think = false;  ///< though neither the template nor the vocabulary has `think_close`
  bool has_tools_in_system_message = false;
  std::string before_words, after_words = "\n";  ///< around what the model says before a call
};

/// The format that a chat template writes.
const Format& format_of(std::string_view chat_template);

struct GrammarOptions {
  std::string answer;  ///< the expression for the content, if that is constrained
  bool must_call = false, parallel = true;
  Rules::Tags tags;
  std::function<bool(const std::string&)> compiles;
};

/// The grammar of a whole reply. A function that is not strict takes any object if its schema cannot be
/// enforced, and for another that is an `InputError`.
std::string reply_grammar(const Expected& expected, const GrammarOptions& options);

}  // namespace vdcores::reply
