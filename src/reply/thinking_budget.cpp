#include "reply/thinking_budget.h"

#include <algorithm>

#include "base/require.h"

namespace vdcores::reply {

ThinkingBudget::ThinkingBudget(std::shared_ptr<const Expected> expected, int tokens, std::vector<int> closing)
    : reader_(std::move(expected), {}, false), left_(tokens), closing_(std::move(closing)) {
  require(!closing_.empty(), "the tokenizer cannot write the end of the thinking");
  reader_.push("", false, false);
}

void ThinkingBudget::push(int token, std::string_view text) {
  written_ = is_closing() && token == closing_[written_] ? (written_ + 1) % closing_.size() : 0;
  if (reader_.is_thinking() && left_ > 0) --left_;
  reader_.push(text, false, false);
}

void ThinkingBudget::narrow(std::span<uint32_t> allowed) const {
  const auto word = static_cast<size_t>(closing_[written_] / 32);
  const uint32_t bit = 1U << closing_[written_] % 32;
  if (!is_closing() || word >= allowed.size() || (allowed[word] & bit) == 0) return;
  std::ranges::fill(allowed, 0);
  allowed[word] = bit;
}

}  // namespace vdcores::reply
