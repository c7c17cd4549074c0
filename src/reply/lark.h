// Reads a client's grammar in Lark's syntax.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace vdcores::reply {

struct Expression {
  enum Kind { kPattern, kName, kSequence, kChoice, kRepeat };
  Kind kind;
  /// A regular expression that needs no brackets in a sequence, a name, or a repeat's suffix such as `{2,}`.
  std::string text;
  std::vector<Expression> parts;
};

struct LarkGrammar {
  std::map<std::string, Expression> definitions;  ///< of rules and terminals
  std::vector<Expression> ignored;                ///< what may come between terminals
};

/// Throws `InputError` with the line of what it cannot read.
LarkGrammar read_lark(std::string_view text);

/// A regular expression for the texts of a grammar.
///
/// llguidance reads Lark, but cannot hold the inside of a JSON string to it, as it can to a pattern. Rules
/// that nest within themselves are followed as deep as a pattern of a moderate size can.
std::string lark_pattern(std::string_view text);

}  // namespace vdcores::reply
