// Under `deterministic`, a request gets the same bits whatever else the engine does.
#include "support/devices.h"
#include "support/engines.h"
#include "support/same_bits.h"

namespace vdcores::testing {
namespace {

class Determinism : public DeviceTest {
 protected:
  Engine open_engine(const TinyShape& shape, EngineOptions options) {
    options.deterministic = true;
    Engine engine = engine_on(std::move(backend_), model_ = tiny_model(shape), options);
    SetUp();
    return engine;
  }

  /// Tokens with their log-probabilities, and then those of the likeliest at each place.
  static std::vector<float> numbers_of(const std::vector<Output>& reply) {
    std::vector<float> numbers;
    for (const Output& output : reply) {
      numbers.insert(numbers.end(), {static_cast<float>(output.token.value_or(-1)), output.logprob});
      for (const TokenLogprob& top : output.top_logprobs) numbers.push_back(top.logprob);
    }
    return numbers;
  }

  ModelSource model_;
};

// Long enough for blocks that need no mask, and for products that are cut along k.
TEST_P(Determinism, LogitsInAnyBatchAndChunks) {
  Engine engine = open_engine({.family = "qwen3", .inner = 800, .heads = 4, .kv_heads = 1, .head_dim = 64},
                              {.max_num_seqs = 128, .max_num_batched_tokens = 128});
  expect_same_bits_in_any_batch(engine, 99);
}

// On Hopper so many decode in a program of their own, with wide products.
TEST_P(Determinism, AmongFortyThatDecode) {
  Engine engine = open_engine({.layers = 1}, {.max_num_seqs = 64, .max_num_batched_tokens = 64});
  std::vector<std::vector<Token>> sequences(40);
  for (int seed = 0; auto& tokens : sequences) tokens = random_tokens(2, model_.config.vocab, ++seed);
  const auto together = engine.logits(sequences, 1);
  for (const int index : {0, 39})
    EXPECT_TRUE(engine.logits({sequences[index]}, 1).front() == together[index]);
}

// In steps of 128 rows the last token decodes, over several rounds of blocks. One core takes its two KV heads
// in turns.
TEST_P(Determinism, ATokenBehindALongContext) {
  for (const int dim : {64, 128})
    for (const char* schedule : {"cores=1", "cores=2 bulk_slots=3"}) {
      Engine engine = open_engine({.layers = 1, .heads = 6, .head_dim = dim},
                                  {.max_num_seqs = 128, .max_num_batched_tokens = 128, .schedule = schedule});
      const std::vector<Token> tokens = random_tokens(257, model_.config.vocab, 1);
      EXPECT_TRUE(engine.logits({tokens}, 128) == engine.logits({tokens}, 125)) << dim << ", " << schedule;
    }
}

TEST_P(Determinism, WhereCoresShareANarrowProductsPartsOfK) {
  Engine engine = open_engine({.inner = 1808, .layers = 1}, {.schedule = "narrow_rows=16 k_splits=4"});
  expect_same_bits_in_any_batch(engine, 23);
}

TEST_P(Determinism, BehindAWindowThatBeginsAtAnOddPage) {
  Engine engine =
      open_engine({.bias = true, .window = 20}, {.max_num_seqs = 64, .max_num_batched_tokens = 64});
  expect_same_bits_in_any_batch(engine, 60);
}

TEST_P(Determinism, WithMoreRowsThanOneTileAndEverythingInFp8) {
  Engine engine = open_engine(
      {.inner = 528, .layers = 1, .heads = 1, .kv_heads = 1},
      {.quantization = "fp8", .kv_cache_dtype = "fp8", .max_num_seqs = 256, .max_num_batched_tokens = 512});
  const std::vector<Token> mine = random_tokens(3, model_.config.vocab, 1);
  Request request{
      .prompt_token_ids = mine, .sampling = {.max_tokens = 1, .temperature = 0}, .cache_salt = "a"};
  const std::vector<float> alone = numbers_of(replies_to(engine, {request}).front());
  Request other = request;
  other.prompt_token_ids = random_tokens(257, model_.config.vocab, 2);
  EXPECT_EQ(numbers_of(replies_to(engine, {other, request}).back()), alone);
}

TEST_P(Determinism, LogitsAreRight) {
  Engine engine = open_engine({.window = 20}, {});
  const std::vector<Token> tokens = random_tokens(55, model_.config.vocab, 1);
  const std::vector<float> exact = plain_logits(model_, tokens, Precision::kFloat);
  EXPECT_LT(relative_error(engine.logits({tokens}, 18).front(), exact),
            2 * relative_error(plain_logits(model_, tokens, Precision::kBf16), exact));
}

TEST_P(Determinism, RepliesWithACachedPrefixAndAfterAPreemption) {
  Engine engine = open_engine({.layers = 1, .vocab = 2309}, {.kv_cache_tokens = 80});
  const auto request = [&](int seed, int length, float temperature) {
    return Request{.prompt_token_ids = random_tokens(length, model_.config.vocab, seed),
                   .sampling = {.max_tokens = 5,
                                .temperature = temperature,
                                .top_p = 0.9F,
                                .seed = seed,
                                .top_logprobs = temperature > 0 ? 2 : 0,
                                .ignore_eos = true}};
  };
  std::vector<Request> requests = {request(1, 31, 1), request(2, 30, 0)};
  std::vector<std::vector<float>> alone;
  alone.reserve(requests.size());
  for (const Request& one : requests) alone.push_back(numbers_of(replies_to(engine, {one}).front()));

  const std::vector<Output> again = replies_to(engine, {requests.back()}).front();
  EXPECT_GT(again.front().cached_tokens, 0);
  EXPECT_EQ(numbers_of(again), alone.back());

  for (Request& one : requests) one.cache_salt = "anew";
  const std::vector<std::vector<Output>> together = replies_to(engine, requests);
  EXPECT_GT(engine.stats().preemptions, 0);
  for (size_t i = 0; i < requests.size(); ++i)
    EXPECT_EQ(numbers_of(together[i]), alone[i]) << "request " << i;
}

VD_TEST_ON_EVERY_DEVICE(Determinism);

}  // namespace
}  // namespace vdcores::testing
