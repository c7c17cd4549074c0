// Families that declare blocks, and KV of several shapes, served on every back end.
#include <algorithm>
#include <cmath>
#include <map>

#include "support/devices.h"
#include "support/engines.h"
#include "support/plain_model.h"
#include "vdcores/family.h"

namespace vdcores::testing {
namespace {

using graph::Module;

/// Each token sees the two before it, through two blocks.
graph::Value shifted(const Module& root, const graph::Value& x) {
  const graph::Value before = root["first"].previous(x);
  return x + before + root["second"].previous(before);
}

graph::Value only_blocks(const Module& root, const graph::Config& c, const graph::Value& tokens) {
  return root["lm_head"].linear(shifted(root, root["embed"].embed(tokens, c.vocab, c.hidden)), c.vocab);
}

graph::Value hybrid(const Module& root, const graph::Config& c, const graph::Value& tokens) {
  graph::Config narrow = c;
  narrow.kv_heads = 1;
  return decoder(root, c, tokens, [&](const Module& m, int index, const graph::Value& x) {
    const graph::Value normed = m["input_layernorm"].rms_norm(shifted(m, x), c.eps);
    return x +
           self_attention(m["self_attn"], index == 0 ? narrow : c, normed, {.window = index == 0 ? 20 : 0});
  });
}

class ServedState : public DeviceTest {
 protected:
  static constexpr int kVocab = TinyShape{}.vocab, kHidden = TinyShape{}.hidden, kReply = 20;
  /// Well above bf16's error in these models, and well below what a wrong block does.
  static constexpr double kTolerance = 0.05;

  struct Reply {
    std::vector<Token> tokens;  // after the prompt's
    std::vector<float> logprobs;
    int cached_tokens = 0;
  };

  /// Three prompts and two choices of a fourth, in chunks, on three slots. The first is paused
  /// once.
  std::vector<Reply> serve(const ModelSource& model) {
    Engine engine =
        engine_on(std::move(backend_), model,
                  {.max_num_seqs = 3, .max_num_batched_tokens = 12, .kv_cache_tokens = 80, .max_loras = 1});
    std::vector<Reply> replies;
    for (const int length : {14, 15, 13, 40, 40}) {
      replies.push_back({random_tokens(length, kVocab, length)});
      engine.add({replies.back().tokens, {.max_tokens = kReply, .seed = replies.size()}});
    }
    for (int step = 0; engine.has_work(); ++step) {
      if (step == 7 || step == 10) engine.set_paused(1, step == 7);
      for (const Output& output : engine.step()) {
        EXPECT_EQ(output.error, "");
        Reply& reply = replies.at(output.request_id - 1);
        reply.tokens.push_back(output.token.value_or(0));
        reply.logprobs.push_back(output.logprob);
        reply.cached_tokens = output.cached_tokens;
      }
    }
    EXPECT_EQ(replies.back().cached_tokens, 32);  // so its first tokens depend on the restored blocks
    preemptions_ = engine.stats().preemptions;
    return replies;
  }

  static void expect_logprobs(const Reply& reply, const std::vector<float>& all_logits) {
    ASSERT_EQ(reply.logprobs.size(), kReply);
    for (size_t position = reply.tokens.size() - kReply; const float logprob : reply.logprobs) {
      const auto logits = std::span(all_logits).subspan((position - 1) * kVocab, kVocab);
      double total = 0;
      for (const float logit : logits) total += std::exp(logit);
      EXPECT_NEAR(logprob, logits[reply.tokens[position]] - std::log(total), kTolerance) << position;
      ++position;
    }
  }

  int64_t preemptions_ = 0;
};

TEST_P(ServedState, BlocksAloneMatchTheirFormula) {
  graph::register_family({.model_type = "only_blocks", .logits = only_blocks});
  const ModelSource model = tiny_model({.family = "only_blocks"});
  std::vector<bf16> table(size_t{kVocab} * kHidden), head(table.size());
  model.weights->read_rows("embed.weight", kVocab, kHidden, 0, kVocab, table.data());
  model.weights->read_rows("lm_head.weight", kVocab, kHidden, 0, kVocab, head.data());
  for (const Reply& reply : serve(model)) {
    std::vector<float> logits(reply.tokens.size() * kVocab);
    for (int position = 0; position < std::ssize(reply.tokens); ++position)
      for (int seen = std::max(0, position - 2); seen <= position; ++seen)
        for (int token = 0; token < kVocab; ++token)
          for (int col = 0; col < kHidden; ++col)
            logits[position * kVocab + token] +=
                head[token * kHidden + col] * table[reply.tokens[seen] * kHidden + col];
    expect_logprobs(reply, logits);
  }
}

TEST_P(ServedState, AHybridInACrampedPoolMatchesItselfInOneStep) {
  graph::register_family({.model_type = "hybrid", .logits = hybrid});
  const ModelSource model = tiny_model({.family = "hybrid"});
  Engine alone = engine_on(open(Device::kCpu), model, {.max_num_seqs = 64});
  for (const Reply& reply : serve(model)) expect_logprobs(reply, alone.logits({reply.tokens}, 64).at(0));
  EXPECT_GT(preemptions_, 0);
}

VD_TEST_ON_EVERY_DEVICE(ServedState);

}  // namespace
}  // namespace vdcores::testing
