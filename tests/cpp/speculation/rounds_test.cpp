// Rounds of speculation on every back end, against the same engine without them.
#include <gmock/gmock.h>

#include <cmath>
#include <map>

#include "ops/speculation/speculation.h"
#include "speculation/draft_folder.h"
#include "support/devices.h"
#include "support/engines.h"
#include "support/stalling_program.h"
#include "vdcores/recurrent.h"

namespace vdcores::testing {
namespace {

using Replies = std::vector<std::vector<Output>>;

std::vector<Token> tokens_of(const std::vector<Output>& reply) {
  std::vector<Token> tokens;
  for (const Output& output : reply) tokens.push_back(output.token.value_or(-1));
  return tokens;
}

class Rounds : public DeviceTest {
 protected:
  /// Drafts are as long as they may be, since the costs of so small a model would often allow none.
  Engine engine_with(const SpeculativeConfig& config) {
    EngineOptions options = options_;
    options.speculative_config = config;
    options.poison_buffers = true;
    auto core = std::make_unique<EngineCore>(make_runner(model_, options, std::move(backend_)),
                                             model_.config.vocab, std::vector<Token>{}, options);
    SetUp();
    core->force_accepts(forced_accepts_);
    return EngineCore::wrap(std::move(core));
  }

  Replies generate(const std::vector<Request>& requests, const SpeculativeConfig& config) {
    Engine engine = engine_with(config);
    return replies_to(engine, requests);
  }

  /// Logits differ in their last bits between steps of different shapes, unless the engine is deterministic.
  /// The seeds here bring no two tokens so close that it matters.
  Replies expect_same_replies(const std::vector<Request>& requests, const SpeculativeConfig& config) {
    const Replies plain = generate(requests, {"none"}), drafted = generate(requests, config);
    const float tolerance = options_.deterministic ? 0 : 0.05F;
    for (size_t index = 0; index < requests.size(); ++index) {
      SCOPED_TRACE(index);
      EXPECT_EQ(tokens_of(drafted[index]), tokens_of(plain[index]));
      for (size_t step = 0; step < plain[index].size() && !HasFailure(); ++step) {
        const Output &got = drafted[index][step], &expected = plain[index][step];
        EXPECT_NEAR(got.logprob, expected.logprob, tolerance) << step;
        EXPECT_TRUE(std::ranges::equal(
            got.top_logprobs, expected.top_logprobs,
            [&](const auto& a, const auto& b) { return std::abs(a.logprob - b.logprob) <= tolerance; }));
      }
    }
    return drafted;
  }

  static void expect_some_right_and_some_wrong(const Replies& replies) {
    int drafted = 0, accepted = 0;
    for (const auto& reply : replies)
      drafted += reply.back().drafted_tokens, accepted += reply.back().accepted_tokens;
    EXPECT_GT(accepted, 0);
    EXPECT_LT(accepted, drafted);
  }

  [[nodiscard]] Request request(int prompt_tokens, SamplingParams sampling) const {
    sampling.max_tokens = GetParam() == Device::kEmulator ? 10 : 24;
    sampling.seed = prompt_tokens;
    return {random_tokens(prompt_tokens, shape_.vocab, prompt_tokens), std::move(sampling)};
  }

  /// A draft has the same noise as the model, so the hotter the draws, the more often it is right.
  void expect_network_changes_nothing(const DraftFolder& folder, const std::string& method) {
    const SpeculativeConfig config{method, folder.path(), 3};
    expect_some_right_and_some_wrong(expect_same_replies(
        {request(13, {.temperature = 4}), request(35, {.temperature = 3, .presence_penalty = 1})}, config));
  }

  /// After each count of `steps`, a run that stalls is queued between a round's draws and their acceptance.
  void expect_recovery(const SpeculativeConfig& config, std::initializer_list<int> steps) {
    SCOPED_TRACE(config.method);
    options_.deterministic = true;
    const SamplingParams few{.temperature = 9, .frequency_penalty = 1, .allowed_token_ids = {{5, 6}}};
    std::vector<Request> lost = {request(17, few), request(3, few)};
    for (Request& one : lost) one.sampling.max_tokens = 200;
    const std::vector<Request> next = {request(17, few), request(4, {.temperature = 20})};
    const Replies expected = generate(next, {"none"});

    Backend& backend = *backend_;
    Engine engine = engine_with(config);
    AttentionThenCopy stalling(backend);
    for (int faults = 0; const int count : steps) {
      SCOPED_TRACE(count);
      for (const Request& one : lost) engine.add(one);
      for (int step = 0; step < count; ++step) engine.step();
      ASSERT_GT(backend.in_flight(), 0);
      if (backend.in_flight() == Backend::kMaxInFlight) backend.wait();
      backend.set_options({.deadline = std::chrono::milliseconds(20), .poison = true});
      stalling.launch(true);
      backend.set_options({.poison = true});

      const std::vector<Output> outputs = engine.step();
      ASSERT_EQ(outputs.size(), lost.size());
      for (const Output& output : outputs) {
        EXPECT_EQ(output.finish_reason, FinishReason::kError);
        EXPECT_TRUE(output.device_fault);
        EXPECT_GT(output.drafted_tokens, 0);
        EXPECT_THAT(output.error, ::testing::HasSubstr("passed its deadline"));
      }
      EXPECT_FALSE(engine.has_work());
      EXPECT_EQ(backend.in_flight(), 0);
      EXPECT_EQ(engine.stats().pages_used, 0);

      const Replies replies = replies_to(engine, next);
      for (size_t index = 0; index < next.size(); ++index)
        EXPECT_EQ(tokens_of(replies[index]), tokens_of(expected[index]));
      expect_some_right_and_some_wrong(replies);
      EXPECT_EQ(engine.stats().device_faults, ++faults);
    }
  }

  int forced_accepts_ = kNone;
  TinyShape shape_{.layers = 1, .vocab = 48};
  ModelSource model_ = tiny_model(shape_);
  EngineOptions options_{.max_num_seqs = 4, .max_num_batched_tokens = 32, .kv_cache_tokens = 1024};
};

TEST_P(Rounds, TheModelAsItsOwnDraftIsAlwaysRight) {
  const DraftFolder folder = DraftFolder::model(shape_);
  model_ = open_model(folder.path());
  const Replies replies = expect_same_replies(
      {request(11, {.temperature = 0}), request(14, {.temperature = 1})}, {"draft_model", folder.path(), 3});
  for (const auto& reply : replies) {
    EXPECT_GE(reply.back().drafted_tokens, 6);
    EXPECT_EQ(reply.back().accepted_tokens, reply.back().drafted_tokens);
  }
}

TEST_P(Rounds, DraftsThatAreNeverRightLeaveNoTrace) {
  // Where a lookup finds nothing, a full draft is of token 0.
  Request never =
      request(12, {.temperature = 0, .frequency_penalty = 2, .top_logprobs = 2, .bad_words = {{0}}});
  never.sampling.max_tokens = 16;
  const Replies replies = expect_same_replies({never}, {.method = "ngram", .prompt_lookup_min = 30});
  EXPECT_GT(replies[0].back().drafted_tokens, 20);
  EXPECT_EQ(replies[0].back().accepted_tokens, 0);
}

TEST_P(Rounds, PenaltiesCountTheDraftsBeforeARowAndKeepOnlyThoseAccepted) {
  // Among so few tokens a lookup is often right, and each count decides draws.
  const std::map<Token, float> few = {{3, 30}, {20, 30}, {47, 30}};
  expect_some_right_and_some_wrong(expect_same_replies(
      {request(9, {.temperature = 0, .frequency_penalty = 2, .logit_bias = few}),
       request(10, {.top_k = 2, .repetition_penalty = 1.1F, .frequency_penalty = 1, .logit_bias = few}),
       request(11, {.temperature = 0, .allowed_token_ids = {{5, 6}}})},
      {.method = "ngram", .num_speculative_tokens = 4, .prompt_lookup_min = 1}));
}

TEST_P(Rounds, WindowsMoveOnlyByWhatWasAccepted) {
  model_ = tiny_model(shape_ = {.family = "qwen3", .vocab = 48, .window = 6});
  expect_some_right_and_some_wrong(expect_same_replies({request(17, {.allowed_token_ids = {{5, 6}}})},
                                                       {.method = "ngram", .prompt_lookup_min = 1}));
}

// The second sequence's rows lie in two groups of eight, and the drafts cross the edges of a block and of a
// cut.
TEST_P(Rounds, DraftsSeeEachOtherInEveryFormOfCache) {
  const SamplingParams few{.temperature = 9, .allowed_token_ids = {{5, 6}}};
  options_.schedule = "split_above_kib=1";
  for (const auto& [head_dim, cache, prompt] : {std::tuple{128, "auto", 29}, {64, "fp8", 124}}) {
    model_ = tiny_model(
        shape_ = {
            .family = "qwen3", .layers = 1, .heads = 4, .kv_heads = 1, .head_dim = head_dim, .vocab = 48});
    options_.kv_cache_dtype = cache;
    expect_some_right_and_some_wrong(
        expect_same_replies({request(2, few), request(prompt, few)},
                            {.method = "ngram", .num_speculative_tokens = 4, .prompt_lookup_min = 1}));
  }
}

graph::Value recurrent_logits(const graph::Module& root, const graph::Config& c, const graph::Value& tokens) {
  const graph::Value x = causal_conv(root["conv"], root["embed"].embed(tokens, c.vocab, c.hidden), 3);
  const graph::Value y = gated_delta_rule(root["delta"], root["qkv"].linear(x, 64), root["z"].linear(x, 32),
                                          root["b"].linear(x, 2), root["a"].linear(x, 2),
                                          {.key_heads = 1, .value_heads = 2, .key_dim = 16, .value_dim = 16});
  return root["lm_head"].linear(root["norm"].rms_norm(x + root["out"].linear(y, c.hidden), c.eps), c.vocab);
}

TEST_P(Rounds, RecurrentStateGoesOnFromTheLastRowThatStands) {
  graph::register_family({.model_type = "recurrent", .logits = recurrent_logits});
  model_ = tiny_model(shape_ = {.family = "recurrent", .vocab = 48});
  const SamplingParams few{.temperature = 9, .allowed_token_ids = {{5, 6}}};
  expect_some_right_and_some_wrong(
      expect_same_replies({request(7, few), request(9, few)},
                          {.method = "ngram", .num_speculative_tokens = 3, .prompt_lookup_min = 1}));
}

TEST_P(Rounds, Eagle3) { expect_network_changes_nothing(DraftFolder::eagle3(shape_), "eagle3"); }

TEST_P(Rounds, Dflash) { expect_network_changes_nothing(DraftFolder::dflash(shape_), "dflash"); }

TEST_P(Rounds, ADeterministicReplyKeepsEveryBit) {
  options_.deterministic = true;
  expect_network_changes_nothing(DraftFolder::eagle3(shape_), "eagle3");
}

TEST_P(Rounds, AFaultBetweenThemEndsTheirRequestsAndTheNextIsRight) {
  expect_recovery({.method = "ngram", .num_speculative_tokens = 3, .prompt_lookup_min = 1}, {3});
}

VD_TEST_ON_EVERY_DEVICE(Rounds);

class ManyRounds : public Rounds {};

TEST_P(ManyRounds, TheLongestDraftsOfSeveralSequencesFitAStep) {
  options_.max_num_batched_tokens = 64;
  const DraftFolder folder = DraftFolder::eagle3(shape_);
  std::vector<Request> requests;
  for (const int length : {3, 8, 15, 16}) requests.push_back(request(length, {.temperature = 20}));
  const Replies replies = expect_same_replies(requests, {"eagle3", folder.path(), kMaxSpeculativeTokens});
  for (const auto& reply : replies) EXPECT_GE(reply.back().drafted_tokens, kMaxSpeculativeTokens);
}

// The device runs what is queued, so it then has no reason to wait for the host.
TEST_P(ManyRounds, OfEveryMethodAreQueuedBeforeTheLastHasBeenAccepted) {
  const DraftFolder model = DraftFolder::model(shape_), eagle = DraftFolder::eagle3(shape_),
                    dflash = DraftFolder::dflash(shape_);
  for (const SpeculativeConfig& config : {SpeculativeConfig{"ngram", "", 3},
                                          {"draft_model", model.path(), 3},
                                          {"eagle3", eagle.path(), 3},
                                          {"dflash", dflash.path(), 3}}) {
    int rounds = 0, followed = 0;
    backend_->observe([&, backend = backend_.get()](const Program& program, std::span<const int32_t> table,
                                                    const Trace& /*trace*/) {
      using Table = speculation::AcceptanceTable;
      if (program.nodes.front().name != "accept" || table[Table::kDrafts + 1] == 0) return;
      ++rounds;
      followed += table[Table::kPatches + 1] > 0 && backend->in_flight() > 0 ? 1 : 0;
    });
    generate({request(5, {.temperature = 2})}, config);
    EXPECT_GE(rounds, 5) << config.method;
    EXPECT_EQ(followed, rounds) << config.method;
  }
}

// Eagle's long chain has more runs than a back end queues, so its fault shows while a step is submitted.
TEST_P(ManyRounds, OfEveryMethodRecoverFromFaults) {
  const DraftFolder model = DraftFolder::model(shape_), eagle = DraftFolder::eagle3(shape_),
                    dflash = DraftFolder::dflash(shape_);
  for (const SpeculativeConfig& config : {SpeculativeConfig{.method = "ngram", .prompt_lookup_min = 1},
                                          {"draft_model", model.path(), 3},
                                          {"eagle3", eagle.path(), 9},
                                          {"dflash", dflash.path(), 3}})
    expect_recovery(config, {3, 6});

  graph::register_family({.model_type = "recurrent_with_faults", .logits = recurrent_logits});
  model_ = tiny_model(shape_ = {.family = "recurrent_with_faults", .vocab = 48});
  expect_recovery({.method = "ngram", .prompt_lookup_min = 1}, {3, 6});
}

// The device then moves the first page of a row's attention too, and not only the last.
TEST_P(ManyRounds, TheLongestDraftsMoveAWindowAcrossPages) {
  shape_ = {.family = "qwen3", .layers = 2, .vocab = 48, .window = 40};
  model_ = tiny_model(shape_);
  Request loop = request(21, {.temperature = 0, .allowed_token_ids = {{5, 6}}});
  loop.sampling.max_tokens = 300;
  for (const bool is_deterministic : {false, true}) {
    options_.deterministic = is_deterministic;
    options_.schedule = is_deterministic ? "" : "split_above_kib=1";
    const Output last = expect_same_replies({loop}, {"ngram", "", kMaxSpeculativeTokens})[0].back();
    EXPECT_GT(last.accepted_tokens, 150);
    EXPECT_LT(last.accepted_tokens, last.drafted_tokens);
  }
}

// Its own draft is right only if the cached pages have the draft's KV too, up to their last row.
TEST_P(ManyRounds, ALaterTurnReusesThePagesOfRounds) {
  const DraftFolder folder = DraftFolder::model(shape_);
  model_ = open_model(folder.path());
  options_.max_num_seqs = 1;
  std::vector<Request> turns = {request(11, {}), request(11, {})};
  turns[0].sampling.max_tokens = 23;  // so that a whole draft ends the second page
  const std::vector<Token> reply = tokens_of(generate({turns[0]}, {"none"}).front());
  turns[1].prompt_token_ids.insert(turns[1].prompt_token_ids.end(), reply.begin(), reply.end());
  const Output last = expect_same_replies(turns, {"draft_model", folder.path(), 3})[1].back();
  EXPECT_EQ(last.cached_tokens, 32);
  EXPECT_GT(last.drafted_tokens, 12);
  EXPECT_EQ(last.accepted_tokens, last.drafted_tokens);
}

// Until the short replies have ended, the batch is too large for drafts.
TEST_P(ManyRounds, ADraftModelCatchesUpWithTheStepsThatLeftItOut) {
  const DraftFolder folder = DraftFolder::model(shape_);
  model_ = open_model(folder.path());
  options_ = {
      .max_num_seqs = 33, .max_num_batched_tokens = 256, .kv_cache_tokens = 2048, .deterministic = true};
  std::vector<Request> requests(33, request(4, {}));
  for (Request& one : requests) one.sampling.max_tokens = 12;
  requests[0].sampling.max_tokens = 30;
  const Output last = expect_same_replies(requests, {"draft_model", folder.path(), 3})[0].back();
  EXPECT_GE(last.drafted_tokens, 9);
  EXPECT_EQ(last.accepted_tokens, last.drafted_tokens);

  int passes = 0;
  backend_->observe([&](const Program& program, std::span<const int32_t> /*table*/, const Trace& /*trace*/) {
    passes += program.nodes.front().name.starts_with("draft.") ? 1 : 0;
  });
  requests[0] = requests[1];
  generate(requests, {"draft_model", folder.path(), 3});
  EXPECT_EQ(passes, 2);  // for the prompts, and once for seven steps
}

// The first turn's mask rules out drafts, so the network cannot pay. Pages without its KV hold NaN.
TEST_P(ManyRounds, ANetworkThatDoesNotPayRestsAndLaterDraftsPastItsGaps) {
  const DraftFolder model = DraftFolder::model(shape_), eagle = DraftFolder::eagle3(shape_),
                    dflash = DraftFolder::dflash(shape_);
  options_.deterministic = options_.poison_buffers = true;
  Request first = request(5, {}), second = request(5, {.temperature = 50});
  first.token_mask = [](std::span<const Token> /*drawn*/, std::span<uint32_t> mask) { mask[0] = ~0U; };
  first.sampling.max_tokens = 200, second.sampling.max_tokens = 60;
  std::ranges::copy(tokens_of(generate({first}, {"none"})[0]), std::back_inserter(second.prompt_token_ids));
  const std::vector<Token> expected = tokens_of(generate({second}, {"none"})[0]);

  for (const DraftFolder* folder : {&model, &eagle, &dflash}) {
    int passes = 0;
    backend_->observe(
        [&](const Program& program, std::span<const int32_t> /*table*/, const Trace& /*trace*/) {
          passes += program.nodes.front().name.starts_with("draft.") ? 1 : 0;
        });
    options_.speculative_config = {.model = folder->path(), .num_speculative_tokens = 3};
    auto owned = std::make_unique<EngineCore>(make_runner(model_, options_, std::move(backend_)),
                                              shape_.vocab, std::vector<Token>{}, options_);
    SetUp();
    EngineCore& core = *owned;
    Engine engine = EngineCore::wrap(std::move(owned));
    replies_to(engine, {first});
    EXPECT_LT(passes, folder == &model ? 9 : 30);
    core.force_accepts(kNone);
    const std::vector<Output> reply = replies_to(engine, {second})[0];
    EXPECT_EQ(tokens_of(reply), expected);
    EXPECT_EQ(reply.back().cached_tokens, 192);
    EXPECT_GT(reply.back().accepted_tokens, 12);
  }
}

// The pool is so small that sequences are preempted.
TEST_P(ManyRounds, EveryMethodKeepsEveryBitOfAMixedBatch) {
  model_ = tiny_model(shape_ = {.family = "qwen3", .vocab = 48, .window = 20});
  options_.deterministic = true;
  options_.kv_cache_tokens = 144;
  std::vector<Request> requests = {
      request(35, {.temperature = 3, .top_p = 0.9F, .top_logprobs = 3}),
      request(35, {.temperature = 0, .repetition_penalty = 1.3F}),
      request(7, {.temperature = 4, .top_k = 20, .frequency_penalty = 0.5F, .prompt_logprobs = 1}),
      request(12, {.temperature = 4, .stop_token_ids = {1, 2, 3, 4, 5, 6}, .min_tokens = 9}),
      request(14, {.temperature = 4, .bad_words = {{1, 2}}}),
      request(15, {.allowed_token_ids = {{7, 8}}})};
  requests[4].token_mask = [](std::span<const Token> drawn, std::span<uint32_t> mask) {
    std::ranges::fill(mask, drawn.empty() || drawn.back() % 2 == 0 ? 0xAAAAAAAA : 0x55555555);
  };
  const DraftFolder model = DraftFolder::model(shape_), eagle = DraftFolder::eagle3(shape_),
                    dflash = DraftFolder::dflash(shape_);
  for (const SpeculativeConfig& config : {SpeculativeConfig{"ngram"},
                                          {"draft_model", model.path()},
                                          {"eagle3", eagle.path()},
                                          {"dflash", dflash.path()}}) {
    SCOPED_TRACE(config.method);
    expect_some_right_and_some_wrong(expect_same_replies(requests, config));
  }
}

// The fourth token is drawn by the row of a draft or by a later step, as the draft was right or wrong.
TEST_P(ManyRounds, TokensFollowTheModelsDistribution) {
  constexpr int kReplies = 2400;
  const std::vector<Token> prompt = {1, 2, 3}, allowed = {1, 2, 3};
  std::vector<Request> requests;
  for (int seed = 0; seed < kReplies; ++seed)
    requests.push_back({prompt, {.max_tokens = 4, .seed = seed, .allowed_token_ids = allowed}});
  const auto chi_square = [&](const Replies& replies) {
    std::map<std::vector<Token>, int> counts;
    for (const auto& reply : replies) ++counts[tokens_of(reply)];
    double sum = 0;
    for (int number = 0; number < 81; ++number) {
      std::vector<Token> text = prompt;
      for (const int unit : {27, 9, 3, 1}) text.push_back(allowed[number / unit % 3]);
      const std::vector<float> logits = plain_logits(model_, text, Precision::kFloat);
      double expected = kReplies;
      for (size_t place = prompt.size(); place < text.size(); ++place) {
        const auto weight = [&](Token token) { return std::exp(logits[(place - 1) * shape_.vocab + token]); };
        expected *= weight(text[place]) / (weight(1) + weight(2) + weight(3));
      }
      sum += std::pow(counts[{text.begin() + 3, text.end()}] - expected, 2) / expected;
    }
    return sum;
  };
  constexpr double kRare = 124.8;  // which 80 degrees of freedom exceed once in a thousand
  const SpeculativeConfig config{.method = "ngram", .prompt_lookup_min = 1};
  const Replies replies = generate(requests, config);
  expect_some_right_and_some_wrong(replies);
  EXPECT_LT(chi_square(replies), kRare);
  forced_accepts_ = 1;  // Accepting wrong drafts would show.
  EXPECT_GT(chi_square(generate(requests, config)), kRare);
}

INSTANTIATE_TEST_SUITE_P(Cpu, ManyRounds, ::testing::Values(Device::kCpu));
INSTANTIATE_TEST_SUITE_P(Gpu, ManyRounds, ::testing::Values(Device::kGpu));

}  // namespace
}  // namespace vdcores::testing
