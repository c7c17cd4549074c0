#include "engine/validation.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/require.h"

namespace vdcores {
namespace {

// Dividing logits by less than this can overflow, and the draw is greedy in all but name.
constexpr float kLowestTemperature = 1e-5F;

// Written so that NaN fails.
template <class T>
void require_within(const char* field, T value, T low, T high) {
  require(value >= low && value <= high, "{} must be from {} to {}, not {}", field, low, high, value);
}

template <class T>
void require_not_negative(const char* field, T value) {
  require(value >= 0 && std::isfinite(value), "{} must be 0 or more, not {}", field, value);
}

void require_share(const char* field, double value) {
  require(value > 0 && value <= 1, "{} must be above 0 and at most 1, not {:g}", field, value);
}

void check_sampling(const SamplingParams& sampling, const ModelInfo& model) {
  require_not_negative("temperature", sampling.temperature);
  require(sampling.top_k >= -1, "top_k must be positive, or 0 or -1 for every token, not {}", sampling.top_k);
  require_within("top_p", sampling.top_p, 0.F, 1.F);
  require_within("min_p", sampling.min_p, 0.F, 1.F);
  require(sampling.repetition_penalty > 0 && std::isfinite(sampling.repetition_penalty),
          "repetition_penalty must be above 0, not {}", sampling.repetition_penalty);
  require_within("presence_penalty", sampling.presence_penalty, -2.F, 2.F);
  require_within("frequency_penalty", sampling.frequency_penalty, -2.F, 2.F);
  require_within("top_logprobs", sampling.top_logprobs, 0, std::min(kMaxTopLogprobs, model.vocab_size));
  require(sampling.logit_bias.size() <= kMaxLogitBiases, "logit_bias has {} entries, but the limit is {}",
          sampling.logit_bias.size(), kMaxLogitBiases);
  for (const auto& [token, bias] : sampling.logit_bias) {
    check_token_ids({&token, 1}, "logit_bias", model);
    require_within("a logit_bias value", bias, -100.F, 100.F);
  }
  check_token_ids(sampling.stop_token_ids, "stop_token_ids", model);
  require_within("prompt_logprobs", sampling.prompt_logprobs.value_or(0), 0,
                 std::min(kMaxTopLogprobs, model.vocab_size));
  check_token_ids(sampling.begin_suppress_tokens, "begin_suppress_tokens", model);
  if (sampling.allowed_token_ids) {
    require(!sampling.allowed_token_ids->empty(), "allowed_token_ids is empty");
    check_token_ids(*sampling.allowed_token_ids, "allowed_token_ids", model);
  }
}

void check_bad_words(const SamplingParams& sampling, const ModelInfo& model) {
  size_t tokens = 0;
  for (const auto* words : {&sampling.bad_words, &sampling.bad_words_ids})
    for (const std::vector<Token>& word : *words) {
      require(!word.empty(), "bad_words has a word without tokens");
      check_token_ids(word, "bad_words", model);
      if (word.size() > 1) tokens += word.size();
    }
  require(tokens <= kMaxBadWordTokens, "bad_words has {} tokens in words of several, but the limit is {}",
          tokens, kMaxBadWordTokens);
}

// A sequence within this length can always finish, if need be with the pool to itself.
int checked_max_length(int64_t prompt_tokens, std::optional<int> max_tokens, const ModelInfo& model,
                       int64_t tokens_in_pool) {
  const bool pool_is_limit = tokens_in_pool < model.max_model_len;
  const int limit = pool_is_limit ? static_cast<int>(tokens_in_pool) : model.max_model_len;
  const char* option = pool_is_limit ? "the whole KV pool (kv_cache_tokens)" : "the context (max_model_len)";
  require(prompt_tokens > 0, "the prompt is empty");
  require(prompt_tokens + (max_tokens == 0 ? 0 : 1) <= limit,
          "the prompt is too long: it has {} tokens, and {} holds {}, reply included", prompt_tokens, option,
          limit);
  if (!max_tokens) return limit;
  require_not_negative("max_tokens", *max_tokens);
  require(prompt_tokens + *max_tokens <= limit,
          "the request is too long: the prompt has {} tokens and max_tokens is {}, but {} holds {}",
          prompt_tokens, *max_tokens, option, limit);
  return static_cast<int>(prompt_tokens) + *max_tokens;
}

SamplingParams normalized(SamplingParams sampling, const ModelInfo& model) {
  if (sampling.temperature < kLowestTemperature || sampling.top_p == 0) sampling.temperature = 0;
  if (sampling.top_k < 0 || sampling.top_k >= model.vocab_size) sampling.top_k = 0;
  std::vector<Token>& stops = sampling.stop_token_ids;
  if (!sampling.ignore_eos) stops.insert(stops.end(), model.eos_token_ids.begin(), model.eos_token_ids.end());
  std::ranges::sort(stops);
  return sampling;
}

}  // namespace

void check_options(const EngineOptions& options) {
  require_not_negative("max_model_len", options.max_model_len);
  require_within("max_num_seqs", options.max_num_seqs, 0, kMaxNumSeqs);
  require_not_negative("max_num_batched_tokens", options.max_num_batched_tokens);
  require(options.kv_cache_tokens == 0 || options.kv_cache_tokens >= kPageTokens,
          "kv_cache_tokens must be at least one page of {}, not {}", kPageTokens, options.kv_cache_tokens);
  require_share("gpu_memory_utilization", options.gpu_memory_utilization);
  require_not_negative("threads", options.threads);
  require_within("max_loras", options.max_loras, 0, kMaxNumSeqs);
  require_within("max_lora_rank", options.max_lora_rank, 0, kMaxLoraRank);
  require_not_negative("tokenizer_size", options.tokenizer_size);
  require_not_negative("device_timeout_s", options.device_timeout_s);
}

void check_token_ids(std::span<const Token> tokens, const char* field, const ModelInfo& model) {
  for (const Token token : tokens) {
    require(token >= 0 && token < model.vocab_size,
            "token id {} in {} is out of range: the vocabulary has ids 0 to {}", token, field,
            model.vocab_size - 1);
  }
}

Sequence checked_sequence(Request request, const ModelInfo& model, const RequestLimits& limits) {
  Sequence sequence;
  sequence.max_length = checked_max_length(std::ssize(request.prompt_token_ids), request.sampling.max_tokens,
                                           model, limits.tokens_in_pool);
  sequence.prompt_tokens = static_cast<int>(request.prompt_token_ids.size());
  check_token_ids(request.prompt_token_ids, "the prompt", model);
  check_sampling(request.sampling, model);
  check_bad_words(request.sampling, model);
  const int min_tokens = request.sampling.min_tokens, room = sequence.max_length - sequence.prompt_tokens;
  require_not_negative("min_tokens", min_tokens);
  require(min_tokens <= room, "min_tokens is {}, but {} allows only {}", min_tokens,
          request.sampling.max_tokens ? "max_tokens" : "the context", room);
  require(request.cache_salt.size() <= kMaxCacheSaltBytes, "cache_salt has {} bytes, but the limit is {}",
          request.cache_salt.size(), kMaxCacheSaltBytes);

  sequence.filter = TokenFilter(request.sampling, std::move(request.token_mask), sequence.prompt_tokens,
                                model, limits.drawable_tokens);
  sequence.tokens = std::move(request.prompt_token_ids);
  sequence.sampling = normalized(std::move(request.sampling), model);
  sequence.cache_salt = std::move(request.cache_salt);
  sequence.priority = request.priority;
  return sequence;
}

}  // namespace vdcores
