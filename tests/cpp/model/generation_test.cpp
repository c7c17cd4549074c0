// Greedy generation on every back end: long and uneven contexts, and tokens that stay on the device.
#include <algorithm>
#include <cmath>
#include <map>

#include "support/devices.h"
#include "support/engines.h"
#include "support/plain_model.h"

namespace vdcores::testing {
namespace {

struct Reply {
  std::vector<Token> tokens;  // after the prompt's
  std::vector<float> logprobs;
};

class Generation : public DeviceTest {
 protected:
  /// Every token must be the reference's likeliest, and have its log-probability, to within twice the
  /// largest error of the reference's own bf16 logits.
  void expect_greedy(const TinyShape& shape, const EngineOptions& options, const std::vector<int>& prompts,
                     int steps) {
    const ModelSource model = tiny_model(shape);
    Engine engine = engine_on(std::move(backend_), model, options);
    std::map<RequestId, Reply> replies;
    for (const int length : prompts) {
      const std::vector<Token> prompt = random_tokens(length, shape.vocab, replies.size());
      replies[engine.add({prompt, {.max_tokens = steps, .temperature = 0}})].tokens = prompt;
    }
    while (engine.has_work())
      for (const Output& output : engine.step()) {
        ASSERT_TRUE(output.token) << output.error;
        replies[output.request_id].tokens.push_back(output.token.value_or(0));
        replies[output.request_id].logprobs.push_back(output.logprob);
      }
    const int drawable = options.tokenizer_size > 0 ? options.tokenizer_size : shape.vocab;
    for (const auto& [id, reply] : replies) {
      ASSERT_EQ(std::ssize(reply.logprobs), steps);
      expect_likeliest(model, reply, drawable);
    }
  }

 private:
  static void expect_likeliest(const ModelSource& model, const Reply& reply, int drawable) {
    const size_t vocab = model.config.vocab, prompt = reply.tokens.size() - reply.logprobs.size();
    const std::vector<float> exact = plain_logits(model, reply.tokens, Precision::kFloat);
    const std::vector<float> rounded = plain_logits(model, reply.tokens, Precision::kBf16);
    float tolerance = 0;
    for (size_t i = (prompt - 1) * vocab; i < exact.size(); ++i)
      tolerance = std::max(tolerance, 2 * std::abs(exact[i] - rounded[i]));
    ASSERT_LT(tolerance, 0.25);
    for (size_t step = 0; step < reply.logprobs.size(); ++step) {
      const std::span logits(&exact[(prompt + step - 1) * vocab], vocab);
      const Token token = reply.tokens[prompt + step];
      double total = 0;
      for (const float logit : logits) total += std::exp(logit);
      EXPECT_LT(token, drawable);
      EXPECT_NEAR(logits[token], std::ranges::max(logits.first(drawable)), tolerance)
          << "prompt of " << prompt << ", step " << step;
      EXPECT_NEAR(reply.logprobs[step], logits[token] - std::log(total), tolerance)
          << "prompt of " << prompt << ", step " << step;
    }
  }
};

TEST_P(Generation, TokensBeyondTheTokenizerAreNeverChosen) {
  expect_greedy({.vocab = 2309}, {.tokenizer_size = 1100}, {3, 15, 1}, 6);
}

TEST_P(Generation, ALongContextOnOneCore) {
  expect_greedy({.layers = 1, .heads = 2, .kv_heads = 1, .head_dim = 128},
                {.max_num_batched_tokens = 512, .schedule = "balance_attention=0"}, {573}, 5);
}

TEST_P(Generation, UnevenContextsAreSplitAndMerged) {
  expect_greedy({.window = 300}, {.max_num_batched_tokens = 256, .schedule = "split_above_kib=1"},
                {766, 5, 190}, 6);
}

TEST_P(Generation, MoreThanEightSequences) {
  expect_greedy({}, {.max_num_batched_tokens = 512, .schedule = "split_above_kib=1"},
                {600, 1, 2, 15, 16, 17, 3, 4, 5, 6, 7}, 4);
}

// A warp that has no part in the prompt runs a lap of the small ring ahead, to the next token's query.
TEST_P(Generation, AShortPromptBesideALongContextOnOneCore) {
  expect_greedy({.layers = 3, .heads = 4, .kv_heads = 1, .head_dim = 128},
                {.max_num_batched_tokens = 32, .schedule = "cores=1,small_slots=3"}, {288, 28, 28, 28, 28},
                6);
}

TEST_P(Generation, PreemptedSequencesAreRecomputed) {
  expect_greedy({.layers = 1}, {.kv_cache_tokens = 80}, {14, 30, 15}, 8);
}

// The pool holds half of one prompt, so every page is used again and again.
TEST_P(Generation, AWindowFreesThePagesBehindIt) {
  expect_greedy({.layers = 1, .window = 20}, {.kv_cache_tokens = 80}, {150, 30, 70}, 20);
}

TEST_P(Generation, LayersWithAndWithoutAWindowHavePoolsOfTheirOwn) {
  expect_greedy({.window = 20}, {.max_num_seqs = 2, .max_num_batched_tokens = 16}, {400, 30}, 4);
}

VD_TEST_ON_EVERY_DEVICE(Generation);

}  // namespace
}  // namespace vdcores::testing
