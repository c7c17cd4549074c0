// We learn what a template would show by rendering the conversation with a mark in place of each text.
// Searching the prompt for the texts themselves would miss escaped ones, and find short ones by chance.

#include "reply/prompt.h"

#include <fmt/format.h>

#include <algorithm>
#include <random>

namespace vdcores::reply {
namespace {

/// No client can know it, and no template treats it specially.
const std::string& mark_start() {
  static const std::string kStart =
      fmt::format("m{:08x}{:08x}", std::random_device()(), std::random_device()());
  return kStart;
}

enum MarkKind : char { kPartMark = 'p', kToolMark = 't', kWordsMark = 'w', kEndMark = 'e' };

std::string mark(MarkKind kind, size_t number) {
  return fmt::format("{}{}{}x", mark_start(), static_cast<char>(kind), number);
}

/// Calls `visit` with the place and number of each mark of a kind.
void for_each_mark(const std::string& text, MarkKind kind, const std::function<void(size_t, size_t)>& visit) {
  const std::string start = mark_start() + static_cast<char>(kind);
  for (size_t at = text.find(start); at != text.npos; at = text.find(start, at + 1)) {
    const size_t number = std::strtoul(text.c_str() + at + start.size(), nullptr, 10);
    if (std::string_view(text).substr(at).starts_with(mark(kind, number))) visit(at, number);
  }
}

struct Wording {
  std::vector<Rewording> rewordings;
  bool as_parts = false;
  bool places_words = false;  ///< we, and not the template, write the words that stand beside a call
};

class Renderer {
 public:
  Renderer(const Format& format, const Render& render) : format_(format), render_(render) {}

  Rendering operator()(Messages messages, const Json::Items& tools, const Wording& wording) const {
    for (const Rewording& rewording : wording.rewordings) messages = rewording(std::move(messages));
    if (format_.has_tools_in_system_message && !tools.empty()) add_tools(messages, tools);
    Strings words;
    for (Json& message : messages) {
      if (wording.places_words && message[kCalls] && has_words(message)) message = set_aside(message, words);
      if (wording.as_parts) {
        const Json part = Json::object({{"type", Json::string("text")}, {"text", message[kContent]}});
        message = message.with(kContent, Json::array({part}));
      }
    }
    Rendering result =
        render_(Json::array(messages).dump(), tools.empty() ? "null" : Json::array(tools).dump());
    if (!words.empty()) result.text = placed(result.text, std::move(words));
    return result;
  }

 private:
  static void add_tools(Messages& messages, const Json::Items& tools) {
    Json::Items functions;
    for (const Json& tool : tools) functions.push_back(tool["function"]);
    if (messages.empty() || !is_from(messages.front(), "system"))
      messages.insert(messages.begin(), new_message("system", ""));
    messages.front() = messages.front().with("tools", Json::string(Json::array(functions).dump()));
  }

  /// A mark in the first call's name stands for the words.
  static Json set_aside(const Json& message, Strings& words) {
    Json::Items calls = message[kCalls].items();
    const std::string name = mark(kWordsMark, words.size()) + calls.front()["function"]["name"].text();
    calls.front() = with_in_function(calls.front(), "name", Json::string(name));
    words.emplace_back(trimmed(message[kContent].text()));
    return saying(message, "").with(kCalls, Json::array(std::move(calls)));
  }

  /// Puts the words before their call, as the model wrote them. In a turn of their own they would teach it to
  /// stop before it calls.
  std::string placed(const std::string& text, Strings words) const {
    constexpr size_t kFarthestOpener = 64;
    std::string out;
    size_t copied = 0;
    for_each_mark(text, kWordsMark, [&](size_t at, size_t number) {
      out.append(text, copied, at - copied);
      copied = at + mark(kWordsMark, number).size();
      const std::string said = number < words.size() ? std::exchange(words[number], {}) : "";
      const size_t nearby = out.size() - std::min(out.size(), kFarthestOpener);
      for (const std::string& opener : format_.openers) {
        const size_t start = std::string_view(out).substr(nearby).rfind(opener);
        if (said.empty() || start == out.npos) continue;
        out.insert(nearby + start, format_.before_words + said + format_.after_words);
        break;
      }
    });
    return out.append(text, copied);
  }

  const Format& format_;
  const Render& render_;
};

class Probe {
 public:
  struct Trial {
    Wording wording;
    Rendering rendering;
    std::string missing;          ///< the first part that it leaves out
    bool has_words_first = true;  ///< before the calls that they stand beside
    bool is_whole() const { return !rendering.failed && missing.empty(); }
  };

  Probe(const Messages& messages, Json::Items tools, const Renderer& render)
      : tools_(std::move(tools)), render_(render) {
    const std::vector<bool> named = names_speaker(messages);
    for (size_t i = 0; i < messages.size(); ++i) turns_.push_back(marked(messages[i], i, named[i]));
    for (size_t i = 0; i < tools_.size(); ++i)
      tools_[i] = with_in_function(tools_[i], "name", Json::string(mark(kToolMark, i)));
  }

  /// The mildest wording under which all is shown, or else the conversation as it is.
  Trial fit(const Format& format) const {
    Trial plain = attempt({});
    if (plain.is_whole()) return plain;
    for (const bool as_parts : {false, true}) {
      Wording wording{.as_parts = as_parts};
      if (as_parts)
        if (Trial trial = attempt(wording); trial.is_whole()) return trial;
      Messages turns = turns_;
      for (const Rewording& rewording : rewordings(format)) {
        const std::string before = Json::array(turns).dump();
        turns = rewording(std::move(turns));
        if (Json::array(turns).dump() == before) continue;
        wording.rewordings.push_back(rewording);
        if (Trial trial = attempt(wording); trial.is_whole()) return fewest(std::move(trial));
      }
    }
    return plain;
  }

  /// The first part that a prompt does not hold letter for letter.
  std::string missing_from(std::string_view prompt) const {
    size_t at = 0;
    for (const Part& part : parts_) {
      const std::string_view text = trimmed(part.text);
      if ((at = prompt.find(text, at)) == prompt.npos) at = prompt.find(text);
      if (at == prompt.npos) return part.name;
    }
    return "";
  }

 private:
  struct Part {
    std::string name, text;
    bool precedes_call = false;
  };

  Json new_mark(std::string name, const Json& value) {
    parts_.push_back({std::move(name), value.text()});
    return Json::string(mark(kPartMark, parts_.size() - 1));
  }

  Json marked(Json message, size_t index, bool is_named) {
    const std::string where = fmt::format("messages[{}]", index);
    if (is_named) message = message.with("name", new_mark(where + ".name", message["name"]));
    Json::Items calls = message[kCalls].items();
    if (has_words(message)) {
      const std::string name = where + ", whose role is " + message["role"].text();
      message = message.with(kContent, new_mark(name, message[kContent]));
      parts_.back().precedes_call = !calls.empty();
    }
    for (size_t i = 0; Json& call : calls) {
      const std::string name = fmt::format("{}.tool_calls[{}]", where, i++);
      call = with_in_function(call, "name", new_mark(name, call["function"]["name"]));
      const Json arguments = call["function"]["arguments"];
      if (!arguments.is_set()) continue;
      Json value = new_mark("the arguments of " + name, arguments);
      if (arguments.kind() == Json::kObject) {
        value = Json::object({{"key", value}});
      } else if (arguments.kind() != Json::kString) {  // some templates show only objects and text
        value = Json::array({value});
      }
      call = with_in_function(call, "arguments", value);
    }
    return calls.empty() ? message : message.with(kCalls, Json::array(std::move(calls)));
  }

  Trial run(const Wording& wording) const {
    Trial trial{wording, render_(turns_, tools_, wording)};
    const std::string& text = trial.rendering.text;
    trial.rendering.failed |= wording.as_parts && text.find("'type': 'text'") != text.npos;  // Python's list
    std::vector<size_t> places(parts_.size(), text.npos);
    for_each_mark(text, kPartMark, [&](size_t at, size_t number) {
      if (number < places.size()) places[number] = std::min(places[number], at);
    });
    for (size_t i = 0; i < parts_.size(); ++i) {
      if (places[i] == text.npos && trial.missing.empty()) trial.missing = parts_[i].name;
      if (parts_[i].precedes_call && places[i] > places[i + 1]) trial.has_words_first = false;
    }
    return trial;
  }

  Trial attempt(Wording wording) const {
    wording.places_words = false;
    Trial trial = run(wording);
    wording.places_words = std::ranges::any_of(parts_, &Part::precedes_call);
    if (!wording.places_words || (trial.is_whole() && trial.has_words_first)) return trial;
    Trial placing = run(wording);
    return placing.is_whole() ? placing : trial;
  }

  /// The last rewording made it whole. Of the others, the most drastic are the first to go.
  Trial fewest(Trial best) const {
    for (auto i = std::ssize(best.wording.rewordings) - 2; i >= 0; --i) {
      Wording fewer = best.wording;
      fewer.rewordings.erase(fewer.rewordings.begin() + i);
      if (Trial trial = attempt(fewer); trial.is_whole()) best = std::move(trial);
    }
    return best;
  }

  Messages turns_;
  Json::Items tools_;
  std::vector<Part> parts_;
  const Renderer& render_;
};

/// Some of Mistral's templates read thinking only from a list of parts, and write it between the usual tags.
void move_thinking_into_content(Messages& messages, const Format& format, std::string_view source) {
  if (source.find("block['thinking']") == source.npos || source.find("reasoning_content") != source.npos)
    return;
  for (Json& message : messages) {
    const Json thinking = message["reasoning_content"];
    if (thinking.text().empty()) continue;
    message =
        saying(message, format.think_open + thinking.text() + format.think_close + message[kContent].text());
  }
}

Rendering cut_at_end_mark(std::string text) {
  const size_t at = text.rfind(mark(kEndMark, 0));
  if (at == text.npos) return {"continue_final_message: it does not show the last message", true};
  const bool trims = !text.substr(at + mark(kEndMark, 0).size()).starts_with(' ');
  text.resize(at);
  if (trims) text.resize(text.find_last_not_of(kSpace) + 1);
  return {std::move(text)};
}

}  // namespace

Prompt write_prompt(std::string_view source, const Messages& given, const Json::Items& offered,
                    bool continues, const Render& render) {
  const Format& format = format_of(source);
  Messages messages = results_in_order(given);
  move_thinking_into_content(messages, format, source);
  if (continues) {
    if (messages.back()[kCalls])
      return {{"continue_final_message would leave out the last tool_calls", true}};
    messages.back() = saying(messages.back(), messages.back()[kContent].text() + mark(kEndMark, 0) + " ");
  }
  Json::Items tools = offered;
  for (Json& tool : tools) tool = tool.with("function", format.for_template(tool["function"]));

  const Renderer renderer(format, render);
  const Probe probe(messages, tools, renderer);
  const Probe::Trial trial = probe.fit(format);
  Prompt prompt{renderer(messages, tools, trial.wording)};
  if (prompt.rendering.failed) return prompt;
  // A template may raise an error at the marks, and none at the real text.
  const bool saw_marks = !trial.rendering.failed;
  const std::string& text = prompt.rendering.text;
  if (const std::string missing = saw_marks ? trial.missing : probe.missing_from(text); !missing.empty())
    return {{"it leaves out " + missing, true}};

  std::vector<bool> is_marked(tools.size());
  for_each_mark(trial.rendering.text, kToolMark, [&](size_t, size_t number) {
    if (number < tools.size()) is_marked[number] = true;
  });
  for (size_t i = 0; i < tools.size(); ++i) {
    const std::string name = tools[i]["function"]["name"].text();
    if (saw_marks ? is_marked[i] : text.find(name) != text.npos) prompt.shown_tools.push_back(name);
  }
  if (continues) prompt.rendering = cut_at_end_mark(text);
  return prompt;
}

}  // namespace vdcores::reply
