#include <algorithm>
#include <cctype>
#include <optional>

#include "base/require.h"
#include "reply/lark.h"
#include "reply/rules.h"

namespace vdcores::reply {
namespace {

constexpr size_t kLongestPattern = 128 << 10, kLongestForDeeperNesting = 16 << 10;
constexpr int kFewestNestings = 3, kMostNestings = 16;

bool is_terminal_name(const std::string& name) {
  return std::ranges::none_of(name, [](unsigned char letter) { return std::islower(letter) != 0; });
}

/// `a: a x | y a | z` is `y* z x*`, so lists that are written that way may have any length.
Expression with_loops(const std::string& name, Expression rule) {
  const auto is_itself = [&](const Expression& part) {
    return part.kind == Expression::kName && part.text == name;
  };
  Expression before{Expression::kChoice}, middle = before, after = before;
  for (Expression option : rule.parts) {
    std::vector<Expression>& parts = option.parts;
    Expression* place = &middle;
    if (!parts.empty() && is_itself(parts.front())) {
      parts.erase(parts.begin());
      place = &after;
    } else if (!parts.empty() && is_itself(parts.back())) {
      parts.pop_back();
      place = &before;
    }
    place->parts.push_back(std::move(option));
  }
  if (middle.parts.size() == rule.parts.size()) return rule;
  return {Expression::kSequence,
          "",
          {{Expression::kRepeat, "*", {before}}, middle, {Expression::kRepeat, "*", {after}}}};
}

/// Writes each rule out where it is used, and within itself at most `nestings` times.
class Unrolling {
 public:
  struct TooLarge : std::exception {};
  using Pattern = std::optional<std::string>;  ///< none, if no text fits

  Unrolling(const LarkGrammar& grammar, int nestings, size_t longest)
      : grammar_(grammar), nestings_(nestings), room_(longest) {}

  Pattern start() {
    const Pattern ignored = write({Expression::kChoice, "", grammar_.ignored}, true, 0);
    gap_ = ignored ? "(?:" + *ignored + ")*" : "";
    return write({Expression::kName, "start"}, false, 0);
  }

  bool was_cut() const { return was_cut_; }

 private:
  void spend(size_t bytes) {
    if (bytes > room_) throw TooLarge();
    room_ -= bytes;
  }

  Pattern terminal(Pattern pattern, bool in_terminal) {
    if (!pattern || in_terminal) return pattern;
    spend(gap_.size());
    return *pattern + gap_;
  }

  Pattern write_name(const std::string& name, bool in_terminal, int depth) {
    const auto definition = grammar_.definitions.find(name);
    require(definition != grammar_.definitions.end(), "{} is not defined", name);
    int& open = open_[name];
    was_cut_ |= open == nestings_;
    if (open == nestings_) return std::nullopt;
    ++open;
    const bool is_terminal = is_terminal_name(name);
    const Pattern body = write(definition->second, in_terminal || is_terminal, depth);
    --open;
    return is_terminal ? terminal(body, in_terminal) : body;
  }

  Pattern write(const Expression& expression, bool in_terminal, int depth) {
    constexpr int kDeepest = 240;  // of groups and their like, in llguidance's regular expressions
    if (++depth > kDeepest) throw TooLarge();
    spend(1 + (expression.kind == Expression::kName ? 0 : expression.text.size()));
    if (expression.kind == Expression::kPattern) return terminal(expression.text, in_terminal);
    if (expression.kind == Expression::kName) return write_name(expression.text, in_terminal, depth);
    Strings parts;
    for (const Expression& part : expression.parts) {
      if (Pattern pattern = write(part, in_terminal, depth)) {
        parts.push_back(std::move(*pattern));
      } else if (expression.kind == Expression::kSequence) {
        return std::nullopt;
      }
    }
    if (expression.kind == Expression::kSequence) return joined(parts, "");
    const std::string& suffix = expression.text;
    if (parts.empty())
      return suffix == "?" || suffix == "*" || suffix.starts_with("{0,") ? Pattern("") : std::nullopt;
    return parts.size() == 1 && suffix.empty() ? parts.front() : "(?:" + joined(parts, "|") + ")" + suffix;
  }

  const LarkGrammar& grammar_;
  int nestings_;
  size_t room_;
  std::string gap_;
  std::map<std::string, int> open_;
  bool was_cut_ = false;
};

}  // namespace

std::string lark_pattern(std::string_view text) {
  LarkGrammar grammar = read_lark(text);
  for (auto& [name, body] : grammar.definitions) body = with_loops(name, std::move(body));
  Unrolling::Pattern pattern;
  for (int nestings = kFewestNestings; nestings <= kMostNestings; ++nestings) {
    const bool is_needed = nestings == kFewestNestings;
    Unrolling unrolling(grammar, nestings, is_needed ? kLongestPattern : kLongestForDeeperNesting);
    try {
      pattern = unrolling.start();
    } catch (const Unrolling::TooLarge&) {
      require(!is_needed, "it is too large, once each rule is written out where it is used");
      break;
    }
    if (!unrolling.was_cut()) break;
  }
  require(pattern.has_value(), "no text fits it");
  return *pattern;
}

}  // namespace vdcores::reply
