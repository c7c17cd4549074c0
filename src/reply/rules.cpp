#include "reply/rules.h"

#include <algorithm>
#include <ctime>

#include "reply/schemas.h"

namespace vdcores::reply {
namespace {

constexpr double kMostSeconds = 0.2;
constexpr int kMostLevels = 200;

double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

std::string matching_itself(std::string_view text) {
  std::string pattern;
  for (const char letter : text) {
    if (std::string_view("\\/.+*?()|[]{}^$").find(letter) != std::string_view::npos) pattern += '\\';
    pattern += letter;
  }
  return pattern;
}

/// A schema's pattern matches anywhere, unless it is anchored.
std::string pattern_terminal(std::string_view pattern) {
  const bool starts = pattern.starts_with('^'), ends = pattern.ends_with('$');
  pattern.remove_prefix(starts ? 1 : 0);
  pattern.remove_suffix(ends ? 1 : 0);
  std::string body;
  bool is_escaped = false;
  for (const char letter : pattern) {
    if ((letter == '/' || letter == '\n') && !is_escaped) body += '\\';
    body += letter == '\n' ? 'n' : letter;
    is_escaped = letter == '\\' && !is_escaped;
  }
  return "/" + (starts ? "" : kAnyText) + "(" + body + ")" + (ends ? "" : kAnyText) + "/";
}

}  // namespace

std::string joined(const Strings& texts, std::string_view separator) {
  std::string all;
  for (const std::string& text : texts) all.append(&text == texts.data() ? "" : separator).append(text);
  return all;
}

std::string json_rule(const Json& schema) {
  // With free white space, a model that would rather say something else pads forever.
  static const Json kLayout = Json::object({{"whitespace_flexible", Json::boolean(false)},
                                            {"item_separator", Json::string(", ")},
                                            {"key_separator", Json::string(": ")}});
  return "%json " + schema.with("x-guidance", kLayout).dump();
}

std::string text_without(const Strings& tags) {
  Strings patterns;
  for (const std::string& tag : tags) patterns.push_back(matching_itself(tag));
  return "/" + kAnyText + "/ & ~/" + kAnyText + "(" + joined(patterns, "|") + ")" + kAnyText + "/";
}

std::string string_terminal(const Json& schema, const std::string& end) {
  refuse_keywords(schema);
  std::string body = text_without({end});
  const long fewest = count_of(schema, "minLength", 0), most = count_of(schema, "maxLength", -1);
  if (fewest > 0 || most >= 0)
    body += " & /(?s:.){" + std::to_string(fewest) + "," + (most < 0 ? "" : std::to_string(most)) + "}/";
  if (const Json pattern = schema["pattern"]; pattern.is_set()) {
    if (pattern.kind() != Json::kString) throw Unenforceable("pattern");
    body += " & " + pattern_terminal(pattern.text());
  }
  return body;
}

Rules::Rules(Tags tags) : expressions_(std::move(tags)), deadline_(thread_seconds() + kMostSeconds) {
  for (const auto& [tag, expression] : expressions_) tags_.push_back(tag);
}

Rules Rules::fork() {
  Rules fork(expressions_);
  fork.deadline_ = deadline_;
  fork.is_fork_ = true;
  fork.prefix_ = new_name() + "_";
  return fork;
}

std::string Rules::literal(std::string_view text) const {
  Strings parts;
  while (!text.empty()) {
    const auto [at, tag] = find_whole(text, tags_);
    if (at != 0) parts.push_back(in_quotes(text.substr(0, at)));
    if (!tag.empty()) parts.push_back(expressions_.find(tag)->second);
    text.remove_prefix(at + tag.size());
  }
  return joined(parts, " ");
}

std::string Rules::text_before(const std::string& tag) {
  if (literal(tag) != in_quotes(tag)) return terminal(text_without({tag}));
  // The tag is no token. The lexer never goes back, so what may be the tag's start must begin a new terminal.
  Strings starts;
  for (size_t length = 1; length < tag.size(); ++length) starts.push_back(in_quotes(tag.substr(0, length)));
  const std::string others = terminal("/[^" + matching_itself(tag.substr(0, 1)) + "]+/");
  return "(" + others + " | " + terminal(joined(starts, " | ")) + ")*";
}

std::string Rules::rule(const std::string& body) {
  return recursive(body, [&] { return body; });
}

std::string Rules::recursive(const std::string& key, const std::function<std::string()>& body) {
  if (is_fork_ && thread_seconds() > deadline_)
    throw Unenforceable("it takes more than 0.2 seconds to compile");
  const auto [entry, is_new] = rules_.try_emplace(key);
  if (is_new) {
    if (++depth_ > kMostLevels) throw Unenforceable("so many levels");
    entry->second = new_name();
    const std::string text = body();
    lines_ += "\n" + entry->second + ": " + text;
    --depth_;
  }
  return entry->second;
}

std::string Rules::terminal(const std::string& body) {
  const auto [entry, is_new] = terminals_.try_emplace(body);
  if (is_new) {
    entry->second = "R" + new_name().substr(1);
    lines_ += "\n" + entry->second + ": " + body;
  }
  return entry->second;
}

}  // namespace vdcores::reply
