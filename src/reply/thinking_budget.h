#pragma once

#include <cstdint>
#include <span>

#include "reply/reader.h"

namespace vdcores::reply {

/// Ends a reply's thinking after so many tokens, by leaving the model no choice but those that close it.
class ThinkingBudget {
 public:
  /// `closing` holds the tokens of the format's `end_of_thinking`.
  ThinkingBudget(std::shared_ptr<const Expected> expected, int tokens, std::vector<int> closing);

  /// Takes each token of the reply, with its bytes.
  void push(int token, std::string_view text);
  /// Narrows the mask of the next token. It waits while a grammar bars the closing, as within a character.
  void narrow(std::span<uint32_t> allowed) const;

 private:
  bool is_closing() const { return written_ != 0 || (reader_.is_thinking() && left_ == 0); }

  Reader reader_;
  int left_;
  std::vector<int> closing_;
  size_t written_ = 0;  // of `closing_`
};

}  // namespace vdcores::reply
