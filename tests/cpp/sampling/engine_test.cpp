// Sampling through the engine, where the next step is queued before the host knows this one's token.
#include <algorithm>
#include <cmath>
#include <map>

#include "sampling/reference.h"
#include "support/devices.h"
#include "support/engines.h"
#include "support/plain_model.h"

namespace vdcores::testing {
namespace {

constexpr TinyShape kShape{.layers = 1, .vocab = 37};

class SampledGeneration : public DeviceTest {
 protected:
  std::vector<std::vector<Output>> generate(const std::vector<Request>& requests,
                                            const EngineOptions& options = {}) {
    Engine engine = engine_on(std::move(backend_), model_, options);
    auto replies = replies_to(engine, requests);
    preemptions_ = engine.stats().preemptions;
    return replies;
  }

  /// Every token must have the highest score given those before it, and the model's own log-probability,
  /// to within twice the largest error of the reference's bf16 logits.
  void expect_highest_scores(const Request& request, const std::vector<Output>& reply) const {
    ASSERT_EQ(std::ssize(reply), request.sampling.max_tokens);
    std::vector<Token> tokens = request.prompt_token_ids;
    const size_t prompt = tokens.size(), vocab = kShape.vocab;
    for (const Output& output : reply) tokens.push_back(output.token.value_or(0));
    const std::vector<float> exact = plain_logits(model_, tokens, Precision::kFloat);
    const std::vector<float> rounded = plain_logits(model_, tokens, Precision::kBf16);
    float tolerance = 0;
    for (size_t i = 0; i < exact.size(); ++i)
      tolerance = std::max(tolerance, 2 * std::abs(exact[i] - rounded[i]));
    ASSERT_LT(tolerance, 0.25);

    for (size_t step = 0; step < reply.size(); ++step) {
      SCOPED_TRACE(step);
      const std::span logits(&exact[(prompt + step - 1) * vocab], vocab);
      const Token token = tokens[prompt + step];
      const std::vector<double> scores = reference_scores(logits, request.sampling, request.prompt_token_ids,
                                                          std::span(tokens).subspan(prompt, step));
      EXPECT_NEAR(scores[token], std::ranges::max(scores), tolerance * request.sampling.repetition_penalty);
      double total = 0;
      for (const float logit : logits) total += std::exp(logit);
      EXPECT_NEAR(reply[step].logprob, logits[token] - std::log(total), tolerance);
      ASSERT_EQ(std::ssize(reply[step].top_logprobs), request.sampling.top_logprobs);
      for (const auto& [other, logprob] : reply[step].top_logprobs)
        EXPECT_NEAR(logprob, logits[other] - std::log(total), tolerance);
    }
  }

  void expect_penalties(const EngineOptions& options) {
    // The bias keeps a reply among a few tokens, so that their counts matter.
    const std::map<Token, float> few = {{3, 30}, {20, 31}, {36, 32}};
    const std::vector<SamplingParams> all = {
        {.repetition_penalty = 3},
        {},
        {.frequency_penalty = 1.5F, .logit_bias = few},
        {.repetition_penalty = 1.2F, .presence_penalty = 2, .frequency_penalty = 0.5F, .top_logprobs = 3},
        {.presence_penalty = 2}};
    std::vector<Request> requests;
    for (SamplingParams params : all) {
      params.temperature = 0;
      params.max_tokens = 14;
      requests.push_back(
          {random_tokens(9 + static_cast<int>(requests.size()), kShape.vocab, requests.size()), params});
    }
    const auto replies = generate(requests, options);
    for (size_t index = 0; index < requests.size(); ++index) {
      SCOPED_TRACE(index);
      expect_highest_scores(requests[index], replies[index]);
    }
  }

  ModelSource model_ = tiny_model(kShape);
  int64_t preemptions_ = 0;
};

TEST_P(SampledGeneration, PenaltiesCountEveryTokenAndSlotsStartClean) {
  expect_penalties({.max_num_seqs = 3});
}

TEST_P(SampledGeneration, PenaltiesSurvivePreemption) {
  expect_penalties({.kv_cache_tokens = 80});
  EXPECT_GT(preemptions_, 0);
}

TEST_P(SampledGeneration, AMaskFollowsTheTokensDrawnSoFar) {
  const auto count_up = [](std::span<const Token> generated, std::span<uint32_t> allowed) {
    const Token next = generated.empty() ? 29 : generated.back() + 1;
    allowed[next / 32] = 1U << next % 32;
  };
  const Request plain{{4, 5, 6}, {.max_tokens = 6, .temperature = 0}};
  const auto replies = generate({plain, {{1, 2}, {.max_tokens = 6, .top_p = 0.5F}, "", count_up}});
  expect_highest_scores(plain, replies[0]);
  ASSERT_EQ(replies[1].size(), 6);
  for (Token next = 29; const Output& output : replies[1]) EXPECT_EQ(output.token, next++);
}

VD_TEST_ON_EVERY_DEVICE(SampledGeneration);

}  // namespace
}  // namespace vdcores::testing
