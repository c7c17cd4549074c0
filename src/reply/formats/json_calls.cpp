// Reads calls whose arguments are JSON.

#include "reply/formats/formats.h"

namespace vdcores::reply {
namespace {

/// Reads on from the opening quote.
Step<> read_string(Reader& reader, Sink sink) {
  static const Strings kMarks = {"\"", "\\"};
  const Sink escaping = [&](std::string_view text) { sink(escaped(text)); };  // models leave line ends in it
  while (true) {
    const std::string mark = co_await reader.through(kMarks, escaping);
    sink(mark);
    if (mark == "\"") co_return;
    const std::string letter = co_await reader.byte();
    sink(letter);
  }
}

}  // namespace

Step<> read_container(Reader& reader, Sink sink) {
  static const Strings kMarks = {"\"", "{", "}", "[", "]", "<"};
  const std::string opener = co_await reader.expect("{", "[");
  sink(opener);
  for (int depth = 1; depth != 0;) {
    const std::string mark = co_await reader.until(kMarks, sink);
    if (mark.empty() || mark == "<") throw MalformedCall();  // the end, or a closing tag
    sink(reader.take(1));
    if (mark == "\"") {
      co_await read_string(reader, sink);
    } else {
      depth += mark == "{" || mark == "[" ? 1 : -1;
    }
  }
}

Step<> read_json_arguments(Reader& reader, const Function& function) {
  reader.begin_call(function);
  co_await read_container(reader, reader.arguments_sink());
  reader.end_call();
}

Step<> read_json_call(Reader& reader) {
  static const Strings kKeys = {R"("name")", R"("arguments")", R"("parameters")", R"("type")", R"("id")"};
  constexpr auto kSpell = +[](const std::string& name) { return in_quotes(name); };
  Strings keys = kKeys;
  const Function* function = nullptr;
  std::string early, id;  // `early` holds arguments that come before the name
  bool has_begun = false;
  co_await reader.expect("{");
  for (std::string mark = ","; mark == ",";) {
    const std::string key = co_await reader.expect_any(keys);
    std::erase(keys, key);
    co_await reader.expect(":");
    if (key == R"("name")") {
      function = co_await reader.expect_function(kSpell);
    } else if (key == R"("type")") {
      co_await reader.expect(R"("function")");
    } else if (key == R"("id")") {
      co_await reader.expect("\"");
      co_await read_string(reader, appending_to(id));
    } else {
      const bool is_null = co_await reader.accept("null");
      if (!is_null) {
        std::erase_if(keys, [](const auto& other) { return other == kKeys[1] || other == kKeys[2]; });
        const std::string brace = co_await reader.peek(Strings(1, "{"));
        if (brace.empty()) throw MalformedCall();
        has_begun = function != nullptr;
        if (has_begun) reader.begin_call(*function);
        const Sink sink = has_begun ? reader.arguments_sink() : appending_to(early);
        co_await read_container(reader, sink);
      }
    }
    mark = co_await reader.expect(",", "}");
  }
  if (function == nullptr) throw MalformedCall();
  if (!has_begun) {
    reader.begin_call(*function);
    reader.add_arguments(early.empty() ? "{}" : early);
  }
  reader.end_call();
}

Step<> read_json_calls(Reader& reader) {
  for (bool has_more = true; has_more;) {
    co_await read_json_call(reader);
    has_more = co_await reader.accept(",");
  }
  co_await reader.close("]");
}

}  // namespace vdcores::reply
