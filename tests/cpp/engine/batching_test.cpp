#include <thread>

#include "engine/harness.h"

namespace vdcores {
namespace {

using testing::HasSubstr;

TEST(Batching, MatchesSoloRepliesAtPageAndChunkEdges) {
  Harness h;
  for (const int prompt : {1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129}) {
    for (const int reply : {1, 2, 15, 16, 17}) h.add(request_of(random_tokens(prompt, reply), reply));
  }
  h.finish();
  for (const auto& [id, reply] : h.replies) EXPECT_EQ(reply.last.finish_reason, FinishReason::kLength);
}

TEST(Batching, QueuesEachDecodeStepBeforeItsTokenReachesTheHost) {
  Harness h;
  h.run(request_of({1, 2, 3}, 40));
  ASSERT_EQ(h.runner->shapes.size(), 40);  // None past max_tokens.
  for (const auto& shape : std::span(h.runner->shapes).subspan(1)) {
    EXPECT_EQ(shape.device_tokens, 1);
    EXPECT_EQ(shape.steps_ahead, 1);
  }
}

TEST(Batching, RunsTheWidestBatchInOneStep) {
  Harness h({.pages = 800, .max_rows = 512, .max_sequences = kMaxNumSeqs});
  for (int i = 0; i < kMaxNumSeqs; ++i) h.add(request_of(random_tokens(2, i), 20));
  h.finish();
  EXPECT_EQ(h.runner->shapes.size(), 20);
}

TEST(Batching, WorksWithFewerRowsThanSequences) {
  Harness h({.max_rows = 1});
  for (int i = 0; i < 4; ++i) h.add(request_of(random_tokens(20, i), 5));
  h.finish();
  EXPECT_EQ(h.engine.info().max_num_seqs, 1);
}

TEST(Batching, StopsAtEosOrAStopTokenAndIncludesIt) {
  Harness h;
  Request request = request_of({1}, 900);
  request.sampling.ignore_eos = false;
  const auto& by_eos = h.run(request);
  EXPECT_EQ(by_eos.last.finish_reason, FinishReason::kStop);
  EXPECT_EQ(by_eos.tokens.back(), toy::kEos);

  request.sampling.ignore_eos = true;
  request.sampling.stop_token_ids = {50, 20};
  const auto& by_token = h.run(request);
  EXPECT_EQ(by_token.last.finish_reason, FinishReason::kStop);
  EXPECT_THAT(by_token.tokens.back(), testing::AnyOf(20, 50));
}

TEST(Batching, WithoutMaxTokensFillsTheContextOrThePool) {
  for (const auto& [sizes, room] : {std::pair(Sizes{.max_model_len = 40}, 40), {Sizes{.pages = 2}, 32}}) {
    Harness h(sizes);
    h.engine.add({.prompt_token_ids = {1, 2, 3}, .sampling = {.ignore_eos = true}});
    size_t tokens = 3;
    while (h.engine.has_work()) tokens += h.engine.step().size();
    EXPECT_EQ(tokens, room);
  }
}

TEST(Batching, UnseededRequestsDiffer) {
  Harness h;
  std::map<RequestId, std::vector<Token>> replies;
  for (int i = 0; i < 2; ++i) h.engine.add(request_of({1}, 20));
  while (h.engine.has_work()) {
    for (const Output& output : h.engine.step()) replies[output.request_id].push_back(output.token.value());
  }
  EXPECT_NE(replies.begin()->second, replies.rbegin()->second);
}

TEST(Batching, PassesLogprobsThrough) {
  Harness h;
  Request request = request_of({4, 5}, 1);
  request.sampling.top_logprobs = 3;
  const uint64_t context = toy::contexts_of(request.prompt_token_ids, toy::weights_of("")).back();
  const Output& output = h.run(request).last;
  EXPECT_EQ(output.logprob, -toy::logit(context, output.token.value()));
  ASSERT_EQ(output.top_logprobs.size(), 3);
  EXPECT_EQ(output.top_logprobs[2].logprob, -toy::logit(context, 2));
}

TEST(Prefill, UsesSmallerChunksWhileOthersDecode) {
  Harness h;
  h.run(request_of(random_tokens(500, 1), 1));
  EXPECT_EQ(h.runner->shapes.front().rows, 64);

  h.runner->shapes.clear();
  const RequestId running = h.add(request_of({1}, 100));
  h.step(2);
  const RequestId long_prompt = h.add(request_of(random_tokens(500, 2), 1));
  h.step(20);
  EXPECT_TRUE(h.replies[long_prompt].last.finish_reason);
  EXPECT_EQ(h.replies[running].tokens.size(), 22);
  for (const auto& shape : h.runner->shapes) EXPECT_LE(shape.rows, 32);
  h.finish();
}

TEST(Prefill, LeavesASmallPartOfATileToTheNextStepWhileOthersDecode) {
  const auto steps_with_prompt = [](int tokens, bool others_decode) {
    Harness h({.max_rows = 128, .max_rows_while_decoding = 96, .tile_rows = 32});
    if (others_decode) h.add(request_of({1}, 10));
    h.step(2);
    h.add(request_of(random_tokens(tokens, 1), 1));
    h.finish();
    std::vector<int> rows;
    for (const auto& shape : h.runner->shapes)
      if (shape.rows > 1) rows.push_back(shape.rows);
    return rows;
  };
  using testing::ElementsAre;
  EXPECT_THAT(steps_with_prompt(20, true), ElementsAre(21));
  EXPECT_THAT(steps_with_prompt(70, true), ElementsAre(64, 8));
  EXPECT_THAT(steps_with_prompt(90, true), ElementsAre(91));
  EXPECT_THAT(steps_with_prompt(135, true), ElementsAre(96, 32, 10));
  EXPECT_THAT(steps_with_prompt(70, false), ElementsAre(70));
}

TEST(Prefill, LengthensOnlyEveryOtherStepOfManyDecodingSequences) {
  const auto steps_with_prompt = [](int decodes) {
    Harness h({.max_rows = 64, .max_rows_while_decoding = 32, .tile_rows = 8});
    for (int i = 0; i < decodes; ++i) h.add(request_of({i}, 20));
    h.step(2);
    h.add(request_of(random_tokens(133, 1), 1));
    h.finish();
    std::vector<int> rows;
    for (const auto& shape : h.runner->shapes)
      if (shape.rows > decodes) rows.push_back(shape.rows);
    return rows;
  };
  using testing::ElementsAre;
  EXPECT_THAT(steps_with_prompt(4), ElementsAre(32, 32, 32, 32, 24, 5));
  EXPECT_THAT(steps_with_prompt(5), ElementsAre(64, 8, 64, 8, 14));
}

TEST(Prefill, HugePromptsDoNotHoldUpAShortOne) {
  Harness h;
  for (int i = 0; i < 2; ++i) h.add(request_of(random_tokens(1000, i), 1));
  h.step();
  const RequestId id = h.add(request_of(random_tokens(20, 9), 1));
  h.finish();
  EXPECT_EQ(h.replies[id].ended_at_step, 3);
}

TEST(Prefill, ShortPromptsDoNotStarveAHugeOne) {
  Harness h;
  const RequestId id = h.add(request_of(random_tokens(640, 0), 1));
  for (int i = 1; i <= 45; ++i) {
    for (int j = 0; j < 4; ++j) h.add(request_of(random_tokens(20, i * 4 + j), 1));
    h.step();
  }
  EXPECT_TRUE(h.replies[id].last.finish_reason);
  h.finish();
}

TEST(Cancel, EndsRunningAndWaitingRequestsAndFreesTheirPages) {
  Harness h({.max_sequences = 1});
  const RequestId running = h.add(request_of(random_tokens(40, 1), 100));
  const RequestId waiting = h.add(request_of({1}, 100));
  h.step(3);
  EXPECT_EQ(h.engine.stats().running, 1);
  EXPECT_EQ(h.engine.stats().waiting, 1);
  EXPECT_EQ(h.engine.stats().pages_used, 3);
  for (const RequestId id : {running, running, waiting, RequestId{99}}) h.engine.cancel(id);
  h.step();
  EXPECT_FALSE(h.engine.has_work());
  EXPECT_EQ(h.replies[running].last.finish_reason, FinishReason::kCancelled);
  EXPECT_EQ(h.replies[waiting].last.finish_reason, FinishReason::kCancelled);
  h.finish();
}

TEST(Threads, AddAndCancelDoNotWaitForAStep) {
  Harness h;
  RequestId other = 0;
  Request request = request_of({1}, 1);
  request.token_mask = [&](std::span<const Token>, std::span<uint32_t> allowed) {
    std::thread([&] {
      other = h.engine.add(request_of({2}, 50));
      h.engine.cancel(other);
      h.engine.load_adapter("late", "folder");
      EXPECT_TRUE(h.engine.has_work() && h.engine.stats().waiting > 0);
    }).join();
    allowed[0] = 1;
  };
  h.engine.add(request);
  h.engine.step();
  const std::vector<Output> outputs = h.engine.step();
  ASSERT_EQ(outputs.size(), 1);
  EXPECT_EQ(outputs[0].request_id, other);
  EXPECT_EQ(outputs[0].finish_reason, FinishReason::kCancelled);
}

TEST(Masks, SeeEveryTokenOnceEvenAcrossPreemption) {
  Harness h({.pages = 8});
  for (int i = 0; i < 6; ++i) {
    Request request = request_of(random_tokens(10, i), 80);
    if (i % 3 != 0) request.token_mask = stateful_mask();
    h.add(request);
  }
  h.finish();
  EXPECT_GT(h.engine.stats().preemptions, 0);
}

TEST(Masks, AFailureEndsOnlyItsRequest) {
  const TokenMask throws_later = [](std::span<const Token> generated, std::span<uint32_t> allowed) {
    if (!generated.empty()) throw std::runtime_error("the grammar is too deep");
    allowed[0] = 2;
  };
  const TokenMask past_the_tokenizer = [](std::span<const Token>, std::span<uint32_t> allowed) {
    allowed[1] = ~0U << 8;
    allowed[2] = ~0U;
  };
  for (const auto& [mask, cause] :
       {std::pair(throws_later, "too deep"), {past_the_tokenizer, "allows no token"}}) {
    Harness h({}, {.tokenizer_size = 40});
    Request request = request_of({1}, 10);
    const RequestId good = h.engine.add(request);
    request.token_mask = mask;
    const RequestId bad = h.engine.add(request);
    std::map<RequestId, Output> last;
    while (h.engine.has_work()) {
      for (const Output& output : h.engine.step()) last[output.request_id] = output;
    }
    EXPECT_EQ(last[good].finish_reason, FinishReason::kLength);
    EXPECT_EQ(last[bad].finish_reason, FinishReason::kError);
    EXPECT_THAT(last[bad].error, HasSubstr(cause));
    h.finish();
  }
}

TEST(Faults, EndRunningRequestsAndSpareTheQueue) {
  Harness h({.max_sequences = 1});
  h.expects_errors = true;
  const Request request = request_of(random_tokens(40, 1), 20);
  const RequestId running = h.add(request);
  const RequestId waiting = h.add(request);
  h.step(3);
  h.runner->fault_next_collect = true;
  h.step();
  EXPECT_THAT(h.replies[running].last.error, HasSubstr("SM 3"));
  EXPECT_TRUE(h.replies[running].last.device_fault);
  EXPECT_FALSE(h.engine.stats().healthy);
  EXPECT_EQ(h.engine.stats().pages_used, 0);
  h.finish();
  EXPECT_EQ(h.replies[waiting].last.finish_reason, FinishReason::kLength);
  EXPECT_EQ(h.replies[waiting].last.cached_tokens, 0);
  EXPECT_TRUE(h.engine.stats().healthy);
  EXPECT_EQ(h.engine.stats().device_faults, 1);
}

TEST(Faults, ARefusedStepLeavesTheEngineUsable) {
  Harness h;
  h.expects_errors = true;
  const RequestId id = h.add(request_of({1}, 20));
  h.step(3);
  h.runner->fault_next_submit = true;
  EXPECT_EQ(h.run(request_of({2}, 5)).last.finish_reason, FinishReason::kError);
  EXPECT_THAT(h.replies[id].last.error, HasSubstr("step table"));
  EXPECT_EQ(h.run(request_of({3}, 5)).last.finish_reason, FinishReason::kLength);
}

TEST(Logits, CoverEveryPositionWhateverTheRowsPerStep) {
  const std::vector sequences = {random_tokens(37, 1), random_tokens(1, 2), random_tokens(16, 3)};
  const std::vector<std::string> adapters = {"a", "", "b"};
  for (const int rows_per_step : {1, 3, 8, 100}) {
    Harness h;
    h.load_adapter("a", "a");
    h.load_adapter("b", "b");
    const auto logits = h.engine.logits(sequences, rows_per_step, adapters);
    for (size_t i = 0; i < sequences.size(); ++i) {
      std::vector<float> expected;
      for (const uint64_t context : toy::contexts_of(sequences[i], toy::weights_of(adapters[i]))) {
        for (Token token = 0; token < toy::kVocab; ++token) expected.push_back(toy::logit(context, token));
      }
      EXPECT_EQ(logits.at(i), expected);
    }
    EXPECT_EQ(h.runner->shapes.front().rows, std::min(2 * rows_per_step + 1, 8));
    h.run(request_of({1}, 3));
  }
}

TEST(Logits, RefuseWhatCannotRun) {
  Harness h({.pages = 2});
  EXPECT_THAT([&] { h.engine.logits({{}}, 1); }, refused_with("empty"));
  EXPECT_THAT([&] { h.engine.logits({{toy::kVocab}}, 1); }, refused_with("out of range"));
  EXPECT_THAT([&] { h.engine.logits({{1}}, 0); }, refused_with("rows_per_step"));
  EXPECT_THAT([&] { h.engine.logits({{1}, {1}, {1}}, 1); }, refused_with("kv_cache_tokens"));
  h.runner->fault_next_collect = true;
  EXPECT_THROW(h.engine.logits({{1}}, 1), DeviceError);
  h.add(request_of({1}, 5));
  h.step();
  EXPECT_THAT([&] { h.engine.logits({{1}}, 1); }, refused_with("while requests run"));
  h.finish();
}

}  // namespace
}  // namespace vdcores
