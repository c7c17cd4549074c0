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
    std::vector<uint32_t> mask(request.token_mask ? mask_words(kVocab) : 0);
    if (request.token_mask) request.token_mask(std::span(reply).last(reply.empty() ? 0 : 1), mask);
    const Token token = draw(context, penalties, sampling.seed.value(), index, mask);
    reply.push_back(token);
    if ((token == kEos && !sampling.ignore_eos) || std::ranges::count(sampling.stop_token_ids, token) > 0)
      break;
    feed(token);
  }
  return reply;
}

}  // namespace vdcores::toy
