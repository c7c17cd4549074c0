// Reads a reply as it arrives, the same way however it is cut up, and in linear time. A format is written as
// if it had the whole text: each of its steps waits when it needs more.
#pragma once

#include <functional>
#include <optional>

#include "reply/json_stream.h"
#include "reply/step.h"
#include "reply/stops.h"

namespace vdcores::reply {

class Format;

struct Function {
  std::string name;
  Json parameters;
  bool is_strict = false;  ///< or forced
  Json grammar;            ///< the `syntax` and `definition` of the one argument, `input`, if it is set
};

/// What a reply may hold besides content.
struct Expected {
  const Format* format = nullptr;
  std::vector<Function> functions;
  bool may_think = false;
  bool starts_thinking = false;  ///< the prompt ends within the thinking
  bool constrained = false;      ///< the content is held to a grammar
  bool continues = false;        ///< the reply goes on from the prompt's last words
};

/// Text as it is written. A call holds a function's name, and the arguments after it are its JSON.
struct Piece {
  enum Kind { kReasoning, kContent, kCall, kArguments };
  Kind kind;
  std::string text;
};

/// A stretch of a reply: as written, in its parts, and as pieces.
struct Settled {
  std::string text, content, reasoning;
  std::vector<std::pair<std::string, std::string>> calls;  ///< the names and arguments of whole ones
  std::vector<Piece> pieces;
};

struct MalformedCall : std::exception {};

using Sink = std::function<void(std::string_view)>;

inline Sink appending_to(std::string& text) {
  return [&text](std::string_view more) { text += more; };
}

class Reader {
 public:
  /// `stops` end the reply where they occur in its content.
  Reader(std::shared_ptr<const Expected> expected, Strings stops, bool inclusive);
  Reader(const Reader&) = delete;

  /// Takes whole characters of UTF-8.
  Settled push(std::string_view text, bool is_final, bool may_stop);
  /// The stop string that was found, or nothing.
  const std::string& hit() const { return hit_; }
  /// The bytes that wait for what comes after them.
  size_t unread() const { return text_.size(); }
  bool is_thinking() const { return is_thinking_; }

  // The rest is for formats.
  const Expected& expected() const { return *expected_; }
  bool is_at_end() const { return ended_ && text_.empty(); }
  std::string take(size_t count);

  /// The option that comes next, after any white space; or nothing.
  Step<std::string> peek(Strings options);
  /// Reads the text if it comes next, after any white space unless that is to count.
  Step<bool> accept(std::string text, bool spaced = true);
  /// Reads one of the options, which must come next.
  Step<std::string> expect_any(Strings options);
  template <class... Texts>
  Step<std::string> expect(Texts... options) {
    return expect_any({std::string(options)...});
  }
  /// Reads the name of a function, as `spell` writes it.
  Step<const Function*> expect_function(std::string (*spell)(const std::string& name));
  /// Reads a tag that may be missing, or cut off by the reply's end.
  Step<> close(std::string tag);
  Step<> skip(std::string letters);
  /// After a tag. The next line keeps its indentation.
  Step<> skip_line_ends();
  /// The next byte, or nothing at the end.
  Step<std::string> byte();

  /// Passes text on up to a marker, which it returns unread; or up to the end.
  Step<std::string> until(Strings markers, Sink sink, bool heeds_stops = false);
  /// As `until`, within a call: it reads the marker too, and there must be one.
  Step<std::string> through(Strings markers, Sink sink);
  /// As `until`, for thinking or content.
  Step<std::string> prose(Piece::Kind kind, Strings markers);
  /// For thinking that begins before its `prose` does.
  void begin_thinking() { is_thinking_ = true; }
  /// Before a tag. White space comes back between the words on its two sides, if there are any.
  void drop_space();

  /// Runs a step that reads calls. What proves not to be a call is content, and gives false.
  Step<bool> calls(std::function<Step<>()> read);
  void begin_call(const Function& function);
  void add_arguments(std::string_view json);
  Sink arguments_sink();
  /// Reads text that is not quoted, through one of `ends`, as a string among the arguments.
  Step<> string_argument(Strings ends);
  void end_call();

 private:
  struct MoreText : std::suspend_always {
    void await_suspend(std::coroutine_handle<> step) const { *waiting = step; }
    std::coroutine_handle<>* waiting;
  };
  struct Stopped : std::exception {};
  struct Call {
    std::string name, arguments;
    JsonStream json;
  };

  MoreText more_text() { return {{}, &waiting_}; }
  Step<> read_reply();
  Step<std::string> look(Strings options, bool spaced);
  size_t leading_space() const;
  void say(Piece::Kind kind, std::string_view words);
  void add(Piece::Kind kind, std::string_view text);

  std::shared_ptr<const Expected> expected_;
  Strings stops_;
  bool inclusive_, ended_ = false, may_stop_ = true, has_content_ = false, is_thinking_ = false;
  std::string text_, hit_;
  std::string space_;                     // white space, which is dropped if a tag follows
  std::string gap_;                       // what goes between content and more of it
  std::optional<std::string> call_text_;  // as written, in case it proves not to be a call
  std::optional<Call> call_;
  Settled settled_;
  std::coroutine_handle<> waiting_;
  std::optional<Step<>> reading_;
};

}  // namespace vdcores::reply
