#include "engine/token_filter.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/require.h"
#include "engine/runner.h"

namespace vdcores {
namespace {

void allow(Token token, std::span<uint32_t> mask) { mask[token / 32] |= 1U << token % 32; }

void bar(Token token, std::span<uint32_t> mask) { mask[token / 32] &= ~(1U << token % 32); }

void bar_from(Token first, std::span<uint32_t> mask) {
  if (first % 32 != 0) mask[first / 32] &= (1U << first % 32) - 1;
  std::ranges::fill(mask.subspan(mask_words(first)), 0);
}

bool allows_any(std::span<const uint32_t> mask) {
  return std::ranges::any_of(mask, [](uint32_t word) { return word != 0; });
}

}  // namespace

TokenFilter::TokenFilter(const SamplingParams& sampling, TokenMask own_mask, int prompt_tokens,
                         const ModelInfo& model, int drawable_tokens)
    : vocab_size_(model.vocab_size),
      drawable_tokens_(drawable_tokens),
      prompt_tokens_(prompt_tokens),
      min_tokens_(sampling.min_tokens),
      own_mask_(std::move(own_mask)),
      tokens_shown_(prompt_tokens_),
      bad_beginnings_(sampling.begin_suppress_tokens) {
  if (sampling.allowed_token_ids) {
    allowed_.resize(mask_words(vocab_size_));
    for (const Token token : *sampling.allowed_token_ids) allow(token, allowed_);
  }
  add_bad_words(sampling.bad_words, false);
  add_bad_words(sampling.bad_words_ids, true);
  if (!allowed_.empty()) {
    bar_from(drawable_tokens_, allowed_);
    require(allows_any(allowed_), "allowed_token_ids and bad_words leave no token that can be drawn");
  }
  if (min_tokens_ == 0) return;
  stops_ = model.eos_token_ids;
  stops_.insert(stops_.end(), sampling.stop_token_ids.begin(), sampling.stop_token_ids.end());
  std::ranges::sort(stops_);
  stops_.erase(std::unique(stops_.begin(), stops_.end()), stops_.end());
}

void TokenFilter::add_bad_words(const std::vector<std::vector<Token>>& words, bool may_begin_in_prompt) {
  for (const std::vector<Token>& word : words) {
    if (word.size() > 1) {
      bad_words_.emplace(word[word.size() - 2], BadWord{word, may_begin_in_prompt});
    } else {
      allowed_.resize(mask_words(vocab_size_), ~0U);
      bar(word.front(), allowed_);
    }
  }
}

bool TokenFilter::applies_to(int draw) const {
  return own_mask_ || !allowed_.empty() || !bad_words_.empty() || draw < min_tokens_ ||
         (draw == 0 && !bad_beginnings_.empty());
}

void TokenFilter::fill(std::span<const Token> tokens, std::span<uint32_t> mask, int ahead) {
  if (own_mask_) {
    call_own_mask(tokens, mask);
  } else {
    std::ranges::fill(mask, ~0U);
    bar_from(drawable_tokens_, mask);
  }
  std::ranges::transform(allowed_, mask, mask.begin(), std::bit_and{});
  bar_ends_of_words(tokens, mask);
  const int draw = static_cast<int>(tokens.size()) - prompt_tokens_ + ahead;
  if (draw == 0)
    for (const Token token : bad_beginnings_) bar(token, mask);
  require(allows_any(mask), "no token can follow: bad_words or allowed_token_ids bar all that are possible");
  if (draw < min_tokens_) bar_stopping(mask);
}

void TokenFilter::call_own_mask(std::span<const Token> tokens, std::span<uint32_t> mask) {
  try {
    own_mask_(tokens.subspan(std::exchange(tokens_shown_, tokens.size())), mask);
  } catch (const std::exception& error) {
    refuse("the token mask failed: {}", error.what());
  } catch (...) {
    refuse("the token mask failed");
  }
  bar_from(drawable_tokens_, mask);
  require(allows_any(mask), "the token mask failed: it allows no token");
}

void TokenFilter::bar_ends_of_words(std::span<const Token> tokens, std::span<uint32_t> mask) const {
  const auto [first, last] = bad_words_.equal_range(tokens.back());
  for (auto entry = first; entry != last; ++entry) {
    const auto& [word, may_begin_in_prompt] = entry->second;
    const auto text = may_begin_in_prompt ? tokens : tokens.subspan(prompt_tokens_);
    const auto beginning = std::span(word).first(word.size() - 1);
    if (text.size() >= beginning.size() && std::ranges::equal(text.last(beginning.size()), beginning))
      bar(word.back(), mask);
  }
}

// A reply that can only stop, as at the end of a grammar, stops early rather than fails.
void TokenFilter::bar_stopping(std::span<uint32_t> mask) const {
  const std::vector<uint32_t> with_stops(mask.begin(), mask.end());
  for (const Token token : stops_) bar(token, mask);
  if (!allows_any(mask)) std::ranges::copy(with_stops, mask.begin());
}

}  // namespace vdcores
