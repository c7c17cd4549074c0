#include "reply/lark.h"

#include <algorithm>
#include <cctype>

#include "base/require.h"

namespace vdcores::reply {
namespace {

const std::string kDecimalPattern = R"((?:[0-9]+\.[0-9]*|\.[0-9]+))",
                  kExponentPattern = "(?:[eE][+-]?[0-9]+)";
const std::string kFloatPattern =
    "(?:[0-9]+" + kExponentPattern + "|" + kDecimalPattern + kExponentPattern + "?)";
const std::string kNumberPattern = "(?:" + kFloatPattern + "|[0-9]+)";

/// What `%import common` offers.
const std::map<std::string, std::string> kCommonTerminals = {{"DIGIT", "[0-9]"},
                                                             {"HEXDIGIT", "[0-9a-fA-F]"},
                                                             {"INT", "[0-9]+"},
                                                             {"SIGNED_INT", "[+-]?[0-9]+"},
                                                             {"DECIMAL", kDecimalPattern},
                                                             {"FLOAT", kFloatPattern},
                                                             {"SIGNED_FLOAT", "[+-]?" + kFloatPattern},
                                                             {"NUMBER", kNumberPattern},
                                                             {"SIGNED_NUMBER", "[+-]?" + kNumberPattern},
                                                             {"ESCAPED_STRING", R"("(?:[^"\\\n]|\\.)*")"},
                                                             {"LCASE_LETTER", "[a-z]"},
                                                             {"UCASE_LETTER", "[A-Z]"},
                                                             {"LETTER", "[a-zA-Z]"},
                                                             {"WORD", "[a-zA-Z]+"},
                                                             {"CNAME", "[_a-zA-Z][_a-zA-Z0-9]*"},
                                                             {"WS_INLINE", R"([ \t]+)"},
                                                             {"WS", R"([ \t\f\r\n]+)"},
                                                             {"CR", R"(\r)"},
                                                             {"LF", R"(\n)"},
                                                             {"NEWLINE", R"((?:\r?\n)+)"},
                                                             {"SH_COMMENT", R"(#[^\n]*)"},
                                                             {"CPP_COMMENT", R"(//[^\n]*)"},
                                                             {"C_COMMENT", R"(/\*(?:[^*]|\*+[^*/])*\*+/)"},
                                                             {"SQL_COMMENT", R"(--[^\n]*)"}};

class LarkReader {
 public:
  explicit LarkReader(std::string_view text) : text_(text) {}

  LarkGrammar read() {
    for (skip(true); at_ < text_.size(); skip(true)) {
      if (accept("%import")) {
        read_import();
      } else if (accept("%ignore")) {
        grammar_.ignored.push_back(read_choice());
      } else if (accept("%llguidance")) {
        expect("{");
        expect("}");
      } else {
        if (!accept("?")) accept("!");  // these shape Lark's tree, and not the text
        const std::string name = read_name();
        expect(":");
        define(name, read_choice());
      }
      skip(false);
      if (at_ < text_.size()) expect("\n");
    }
    return std::move(grammar_);
  }

 private:
  [[noreturn]] void fail(std::string_view cause) const {
    refuse("line {}: {}", 1 + std::ranges::count(text_.substr(0, at_), '\n'), cause);
  }

  [[noreturn]] void fail_at_next() const {
    if (at_ == text_.size() || next() == '\n') fail("it ends too soon");
    const bool is_ascii = std::isprint(static_cast<unsigned char>(next())) != 0;
    fail(is_ascii ? fmt::format("'{}' is not supported here", next()) : "a character is not supported here");
  }

  char next() const { return at_ < text_.size() ? text_[at_] : '\0'; }
  bool comes(std::string_view word) const { return text_.substr(at_).starts_with(word); }

  std::string_view take_any_of(std::string_view letters) {
    const size_t start = std::exchange(at_, std::min(text_.find_first_not_of(letters, at_), text_.size()));
    return text_.substr(start, at_ - start);
  }

  /// Skips spaces and comments.
  void skip(bool line_ends_too) {
    for (size_t before = text_.npos; before != at_;) {
      before = at_;
      take_any_of(line_ends_too ? " \t\r\n" : " \t\r");
      if (comes("//") || comes("#")) at_ = std::min(text_.find('\n', at_), text_.size());
    }
  }

  bool accept(std::string_view word) {
    skip(false);
    if (!comes(word)) return false;
    at_ += word.size();
    return true;
  }

  void expect(std::string_view word) {
    if (!accept(word)) fail_at_next();
  }

  bool has_name_next() const {
    return std::isalnum(static_cast<unsigned char>(next())) != 0 || next() == '_' ||
           (next() == '-' && !comes("->"));
  }

  std::string read_name() {
    skip(false);
    std::string name;
    while (has_name_next()) name += text_[at_++];
    if (name.empty()) fail_at_next();
    return name;
  }

  void define(const std::string& name, Expression body) {
    if (!grammar_.definitions.emplace(name, std::move(body)).second) fail(name + " is defined twice");
  }

  void read_import() {
    if (read_name() != "common") fail("only common can be imported");
    const bool is_list = accept("(");
    if (!is_list) expect(".");
    do {
      const auto terminal = kCommonTerminals.find(read_name());
      if (terminal == kCommonTerminals.end()) fail("common has no such terminal");
      define(accept("->") ? read_name() : terminal->first, {Expression::kPattern, terminal->second});
    } while (is_list && accept(","));
    if (is_list) expect(")");
  }

  Expression read_choice() {
    constexpr int kDeepest = 30;
    if (++depth_ > kDeepest) fail("it has too many levels of brackets");
    Expression choice{Expression::kChoice};
    size_t end = 0;
    do {
      Expression sequence{Expression::kSequence};
      for (skip(false);
           at_ < text_.size() && !comes("->") && std::string_view("|)]\n").find(next()) == text_.npos;
           skip(false))
        sequence.parts.push_back(read_repeat());
      if (accept("->")) read_name();
      choice.parts.push_back(std::move(sequence));
      end = at_;
      skip(true);
    } while (accept("|"));
    at_ = end;
    --depth_;
    return choice;
  }

  std::string read_digits() {
    skip(false);
    return std::string(take_any_of("0123456789"));
  }

  Expression read_repeat() {
    Expression atom = read_atom();
    std::string suffix;
    for (const char* sign : {"?", "*", "+"})
      if (suffix.empty() && accept(sign)) suffix = sign;
    if (const bool has_braces = suffix.empty() && accept("{");
        has_braces || (suffix.empty() && accept("~"))) {
      const std::string fewest = read_digits();
      const std::string most = accept(has_braces ? "," : "..") ? read_digits() : fewest;
      if (fewest.empty() && most.empty()) fail_at_next();
      if (has_braces) expect("}");
      suffix = "{" + (fewest.empty() ? "0" : fewest) + "," + most + "}";
    }
    return suffix.empty() ? atom : Expression{Expression::kRepeat, suffix, {std::move(atom)}};
  }

  Expression read_atom() {
    if (const bool is_optional = accept("["); is_optional || accept("(")) {
      Expression inner = read_choice();
      expect(is_optional ? "]" : ")");
      return is_optional ? Expression{Expression::kRepeat, "?", {std::move(inner)}} : inner;
    }
    if (accept("/")) {
      const std::string body = read_through('/');
      std::string flags(take_any_of("imslux"));
      std::erase(flags, 'l');
      return {Expression::kPattern, "(?" + flags + ":" + body + ")"};
    }
    if (!accept("\"")) return {Expression::kName, read_name()};
    const std::string literal = read_through('"');
    if (!take_any_of("i").empty()) return {Expression::kPattern, "(?i:" + literal + ")"};
    if (!accept("..")) return {Expression::kPattern, literal};
    expect("\"");
    return {Expression::kPattern, "[" + literal + "-" + read_through('"') + "]"};
  }

  /// The inside of a string or a regular expression, as a regular expression. Their escapes are mostly alike.
  std::string read_through(char end) {
    constexpr std::string_view kSigns = ".+*?()|[]{}^$-&~", kEscapes = "\\nrtfxuU";
    const bool is_string = end == '"';
    std::string pattern;
    for (; next() != end; ++at_) {
      const bool is_escaped = next() == '\\';
      if (is_escaped) ++at_;
      if (at_ >= text_.size() || next() == '\n') fail("a string or a regular expression has no end");
      if (is_escaped && next() != end && next() != '/') {
        if (is_string && kEscapes.find(next()) == kEscapes.npos) fail("a string has an unknown escape");
        pattern += '\\';
      } else if (is_string && kSigns.find(next()) != kSigns.npos) {
        pattern += '\\';
      }
      pattern += next();
    }
    ++at_;
    return pattern;
  }

  std::string_view text_;
  size_t at_ = 0;
  int depth_ = 0;
  LarkGrammar grammar_;
};

}  // namespace

LarkGrammar read_lark(std::string_view text) { return LarkReader(text).read(); }

}  // namespace vdcores::reply
