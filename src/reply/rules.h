// Writes the rules of a grammar in llguidance's Lark syntax.
#pragma once

#include <functional>

#include "reply/json.h"
#include "reply/stops.h"

namespace vdcores::reply {

inline const std::string kAnyText = "(?s:.*)";

std::string joined(const Strings& texts, std::string_view separator);

/// The expression for the JSON that fits a schema.
std::string json_rule(const Json& schema);

/// The body of a terminal for any text that holds none of the tags.
std::string text_without(const Strings& tags);

/// The same for a string that is not quoted, so that all it cannot hold is what would end it.
std::string string_terminal(const Json& schema, const std::string& end);

class Rules {
 public:
  /// The expression for each tag, which the vocabulary may hold as a token.
  using Tags = std::map<std::string, std::string, std::less<>>;

  explicit Rules(Tags tags);

  /// Rules for a client's schema, with names of their own so that they may be thrown away. All forks together
  /// have a limited time, since references can multiply the rules of a small schema.
  Rules fork();
  void adopt(const Rules& fork) { lines_ += fork.lines_; }

  /// The expression for this very text.
  std::string literal(std::string_view text) const;
  /// The expression for any text up to a tag, which must be able to come next.
  std::string text_before(const std::string& tag);
  // These give a name, which is the same for the same body or key.
  std::string rule(const std::string& body);
  std::string terminal(const std::string& body);
  /// A rule whose body may ask for it again.
  std::string recursive(const std::string& key, const std::function<std::string()>& body);

  std::string grammar(const std::string& start) const { return "start: " + start + lines_; }

 private:
  std::string new_name() { return prefix_ + std::to_string(count_++); }

  Tags expressions_;
  Strings tags_;
  double deadline_;
  bool is_fork_ = false;
  int count_ = 0, depth_ = 0;
  std::string prefix_ = "r", lines_;
  std::map<std::string, std::string> rules_, terminals_;
};

}  // namespace vdcores::reply
