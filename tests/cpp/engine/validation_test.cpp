#include "engine/validation.h"

#include <limits>

#include "engine/harness.h"

namespace vdcores {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

TEST(Validation, ABadRequestIsRefusedAloneAndByCause) {
  const std::vector<std::pair<Request, std::string>> cases = {
      {{}, "the prompt is empty"},
      {{random_tokens(100, 1)}, "it has 100 tokens, and the context (max_model_len) holds 100"},
      {{{1}, {.max_tokens = 100}}, "max_tokens is 100, but the context (max_model_len) holds 100"},
      {{{1}, {.max_tokens = std::numeric_limits<int>::max()}}, "too long"},
      {{{1}, {.max_tokens = -1}}, "max_tokens must be 0 or more"},
      {{random_tokens(101, 1), {.max_tokens = 0}}, "the prompt is too long"},
      {{{1}, {.max_tokens = 3, .min_tokens = 4}}, "min_tokens is 4, but max_tokens allows only 3"},
      {{{1}, {.min_tokens = 100}}, "min_tokens is 100, but the context allows only 99"},
      {{{1}, {.min_tokens = -1}}, "min_tokens"},
      {{{1}, {.allowed_token_ids = std::vector<Token>{}}}, "allowed_token_ids is empty"},
      {{{1}, {.allowed_token_ids = std::vector{toy::kVocab}}}, "token id 70 in allowed_token_ids"},
      {{{1}, {.allowed_token_ids = std::vector{3}, .bad_words = {{3}}}}, "leave no token"},
      {{{1}, {.bad_words = {{1}, {}}}}, "a word without tokens"},
      {{{1}, {.bad_words = {random_tokens(kMaxBadWordTokens + 1, 1)}}}, "bad_words has 16385 tokens"},
      {{{1}, {.bad_words_ids = {{1, -1}}}}, "token id -1 in bad_words"},
      {{{1}, {.begin_suppress_tokens = {-1}}}, "token id -1 in begin_suppress_tokens"},
      {{{1}, {.prompt_logprobs = 21}}, "prompt_logprobs"},
      {{{1, -1}}, "token id -1 in the prompt"},
      {{{toy::kVocab}}, "token id 70 in the prompt"},
      {{{1}, {.temperature = -1}}, "temperature"},
      {{{1}, {.temperature = kNan}}, "temperature"},
      {{{1}, {.temperature = kInfinity}}, "temperature"},
      {{{1}, {.top_k = -2}}, "top_k"},
      {{{1}, {.top_p = -1}}, "top_p"},
      {{{1}, {.top_p = 1.5}}, "top_p"},
      {{{1}, {.min_p = kNan}}, "min_p"},
      {{{1}, {.repetition_penalty = 0}}, "repetition_penalty"},
      {{{1}, {.presence_penalty = 3}}, "presence_penalty"},
      {{{1}, {.frequency_penalty = -3}}, "frequency_penalty"},
      {{{1}, {.logit_bias = {{toy::kVocab, 1.F}}}}, "token id 70 in logit_bias"},
      {{{1}, {.logit_bias = {{1, kInfinity}}}}, "a logit_bias value"},
      {{{1}, {.top_logprobs = 21}}, "top_logprobs"},
      {{{1}, {.stop_token_ids = {-5}}}, "token id -5 in stop_token_ids"},
      {{{1}, {}, "ghost"}, "no adapter named 'ghost'"},
  };
  Harness h({.max_model_len = 100});
  h.add(request_of({1}, 99));
  for (const auto& refusal : cases) {
    EXPECT_THAT([&] { h.engine.add(refusal.first); }, refused_with(refusal.second));
    h.step();
  }
  h.finish();
}

TEST(Validation, ARequestLargerThanThePoolIsRefusedAtOnce) {
  Harness h({.pages = 4});
  EXPECT_THAT([&] { h.add(request_of(random_tokens(64, 1), 1)); }, refused_with("kv_cache_tokens"));
  EXPECT_THAT([&] { h.add(request_of({1}, 64)); }, refused_with("kv_cache_tokens"));
  EXPECT_EQ(h.run(request_of({1}, 63)).tokens.size(), 63);
}

TEST(Validation, TheRunnerSeesOneSpellingOfGreedyAndOfNoTopK) {
  const ModelInfo model{.vocab_size = 70, .max_model_len = 10, .kv_cache_tokens = 16};
  for (const int top_k : {-1, 70, 1000}) {
    const SamplingParams sampling =
        checked_sequence({{1}, {.temperature = 1e-30F, .top_k = top_k}}, model, {16, 70}).sampling;
    EXPECT_EQ(sampling.temperature, 0);
    EXPECT_EQ(sampling.top_k, 0);
  }
  EXPECT_EQ(checked_sequence({{1}, {.top_p = 0}}, model, {16, 70}).sampling.temperature, 0);
}

TEST(Validation, ABadOptionIsRefusedByName) {
  const std::vector<std::pair<EngineOptions, std::string>> cases = {
      {{.max_model_len = -1}, "max_model_len"},
      {{.max_num_seqs = 257}, "max_num_seqs"},
      {{.max_num_batched_tokens = -1}, "max_num_batched_tokens"},
      {{.kv_cache_tokens = 15}, "kv_cache_tokens"},
      {{.gpu_memory_utilization = 90}, "gpu_memory_utilization"},
      {{.threads = -1}, "threads"},
      {{.max_loras = -1}, "max_loras"},
      {{.max_lora_rank = 257}, "max_lora_rank"},
      {{.device_timeout_s = kNan}, "device_timeout_s"},
  };
  EXPECT_NO_THROW(check_options({}));
  for (const auto& refusal : cases)
    EXPECT_THAT([&] { check_options(refusal.first); }, refused_with(refusal.second));
}

}  // namespace
}  // namespace vdcores
