// A model made of hashes. As in a transformer, each KV entry depends on its token, the adapter and every
// entry before it, so a wrong page anywhere changes every later token.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "engine/runner.h"

namespace vdcores::toy {

inline constexpr int kVocab = 70;
inline constexpr Token kEos = 7;

constexpr uint64_t mix(uint64_t a, uint64_t b) {
  const uint64_t hash = (a * 0x9E3779B97F4A7C15U + b + 1) * 0xBF58476D1CE4E5B9U;
  return hash ^ hash >> 29;
}

/// What an adapter's folder holds. The base model's is "".
inline uint64_t weights_of(const std::string& folder) { return std::hash<std::string>{}(folder); }

/// `context` is the `mix` of all entries so far.
constexpr uint64_t kv_entry(uint64_t context, uint64_t weights, Token token) {
  return mix(mix(context, weights), token);
}

constexpr float logit(uint64_t context, Token token) {
  return static_cast<float>(mix(context, token) % 4096);
}

/// `penalties` is the `mix` of every token of the sequence. An empty mask allows all.
inline Token draw(uint64_t context, uint64_t penalties, uint64_t seed, int index,
                  std::span<const uint32_t> mask) {
  std::vector<Token> allowed;
  for (Token token = 0; token < kVocab; ++token) {
    if (mask.empty() || (mask[token / 32] >> token % 32 & 1U) != 0) allowed.push_back(token);
  }
  return allowed.at(mix(mix(context, penalties), mix(seed, index)) % allowed.size());
}

/// The context after each token.
inline std::vector<uint64_t> contexts_of(std::span<const Token> tokens, uint64_t weights) {
  std::vector<uint64_t> contexts;
  uint64_t context = 0;
  for (const Token token : tokens)
    contexts.push_back(context = mix(context, kv_entry(context, weights, token)));
  return contexts;
}

/// The log-probabilities of the prompt, if the request asks for them.
inline std::vector<float> scores_of(const Request& request, const std::string& adapter_folder) {
  const std::vector<Token>& prompt = request.prompt_token_ids;
  const std::vector<uint64_t> contexts = contexts_of(prompt, weights_of(adapter_folder));
  std::vector<float> scores;
  for (size_t i = 1; request.sampling.prompt_logprobs && i < prompt.size(); ++i)
    scores.push_back(-logit(contexts[i - 1], prompt[i]));
  return scores;
}

/// Whether the options bar `token` after `reply`.
inline bool is_barred(const Request& request, const std::vector<Token>& reply, Token token) {
  const SamplingParams& sampling = request.sampling;
  const auto is_in = [&](const std::vector<Token>& list) { return std::ranges::count(list, token) > 0; };
  const auto ends_with_one_of = [&](std::vector<Token> text, const std::vector<std::vector<Token>>& words) {
    text.insert(text.end(), reply.begin(), reply.end());
    text.push_back(token);
    return std::ranges::any_of(words, [&](const std::vector<Token>& word) {
      return word.size() <= text.size() && std::equal(word.rbegin(), word.rend(), text.rbegin());
    });
  };
  return (sampling.allowed_token_ids && !is_in(*sampling.allowed_token_ids)) ||
         (std::ssize(reply) < sampling.min_tokens && (token == kEos || is_in(sampling.stop_token_ids))) ||
         (reply.empty() && is_in(sampling.begin_suppress_tokens)) ||
         (!sampling.bad_words.empty() && ends_with_one_of({}, sampling.bad_words)) ||
         (!sampling.bad_words_ids.empty() &&
          ends_with_one_of(request.prompt_token_ids, sampling.bad_words_ids));
}

/// The reply to a request that runs alone, with no pages and no steps.
inline std::vector<Token> reply_to(const Request& request, const std::string& adapter_folder) {
  const SamplingParams& sampling = request.sampling;
  uint64_t context = 0;
  uint64_t penalties = 0;
  const auto feed = [&](Token token) {
    context = mix(context, kv_entry(context, weights_of(adapter_folder), token));
    penalties = mix(penalties, token);
  };
  std::ranges::for_each(request.prompt_token_ids, feed);
  std::vector<Token> reply;
  for (int index = 0; index < sampling.max_tokens.value(); ++index) {
    std::vector<uint32_t> mask(mask_words(kVocab), request.token_mask ? 0 : ~0U);
    if (request.token_mask) request.token_mask(std::span(reply).last(reply.empty() ? 0 : 1), mask);
    for (Token token = 0; token < kVocab; ++token)
      if (is_barred(request, reply, token)) mask[token / 32] &= ~(1U << token % 32);
    const Token token = draw(context, penalties, sampling.seed.value(), index, mask);
    reply.push_back(token);
    if ((token == kEos && !sampling.ignore_eos) || std::ranges::count(sampling.stop_token_ids, token) > 0)
      break;
    feed(token);
  }
  return reply;
}

}  // namespace vdcores::toy
