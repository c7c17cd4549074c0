#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "vdcores/engine.h"

namespace vdcores {

/// The tokens that a request's options bar, and its own `TokenMask`, as one mask for each draw.
class TokenFilter {
 public:
  TokenFilter() = default;
  /// The options' token ids have been checked. Throws `InputError` if they leave nothing to draw.
  TokenFilter(const SamplingParams& sampling, TokenMask own_mask, int prompt_tokens, const ModelInfo& model,
              int drawable_tokens);

  /// Whether the reply's token with this index needs a mask.
  [[nodiscard]] bool applies_to(int draw) const;
  /// Whether a mask depends on nothing but the token's index, so that it can be made for a draft's row.
  [[nodiscard]] bool can_look_ahead() const { return !own_mask_ && bad_words_.empty(); }
  /// Sets the bits of the tokens that may follow `tokens`, which are the prompt and the reply so far, in a
  /// clear mask. With `ahead`, so many drafts come between. Throws `Error` if there are none.
  void fill(std::span<const Token> tokens, std::span<uint32_t> mask, int ahead = 0);

 private:
  struct BadWord {
    std::vector<Token> tokens;
    bool may_begin_in_prompt;
  };

  void add_bad_words(const std::vector<std::vector<Token>>& words, bool may_begin_in_prompt);
  void call_own_mask(std::span<const Token> tokens, std::span<uint32_t> mask);
  void bar_ends_of_words(std::span<const Token> tokens, std::span<uint32_t> mask) const;
  void bar_stopping(std::span<uint32_t> mask) const;

  int vocab_size_ = 0, drawable_tokens_ = 0, prompt_tokens_ = 0, min_tokens_ = 0;
  TokenMask own_mask_;
  size_t tokens_shown_ = 0;                  // To `own_mask_`. The prompt counts as shown.
  std::vector<uint32_t> allowed_;            // Empty if all tokens are.
  std::multimap<Token, BadWord> bad_words_;  // Of several tokens, by the last but one.
  std::vector<Token> bad_beginnings_;
  std::vector<Token> stops_;
};

}  // namespace vdcores
