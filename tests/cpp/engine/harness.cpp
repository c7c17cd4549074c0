#include "engine/harness.h"

#include "engine/speculation/methods.h"

namespace vdcores {
namespace {

class ReplyAsDraft final : public DraftMethod {
 public:
  ReplyAsDraft(const Harness& harness, const Sizes& sizes)
      : DraftMethod(sizes.looks_up ? ngram(sizes)->traits() : Traits{sizes.most_drafts}),
        harness_(harness),
        ngram_(sizes.looks_up ? ngram(sizes) : nullptr) {}

  Token place_of(const Sequence& sequence, int index) const override {
    ids_[sequence.slot] = sequence.id;
    return DraftMethod::place_of(sequence, index);
  }
  float chance(int matched) const override {
    return ngram_ ? ngram_->chance(matched) : DraftMethod::chance(matched);
  }

  Token draft_of(int slot, int index) const {
    const std::vector<Token>& reply = harness_.replies.at(ids_.at(slot)).expected;
    const Token right = index < std::ssize(reply) ? reply[index] : 0;
    return harness_.spoils(ids_.at(slot), index) ? (right + 1) % toy::kVocab : right;
  }

 private:
  static std::shared_ptr<DraftMethod> ngram(const Sizes& sizes) {
    return open_draft_method({}, {.speculative_config = {"ngram", "", sizes.most_drafts}}, false);
  }

  const Harness& harness_;
  std::shared_ptr<DraftMethod> ngram_;
  mutable std::map<int, RequestId> ids_;  // by slot
};

/// As on a GPU: eight rows cost what one does.
StepCosts fake_costs(int rows, int drafts) {
  StepCosts costs{.of_drafts = std::vector(drafts + 1, 0.1F), .of_preparing = 0.015F};
  costs.of_drafts.front() = 0;
  for (int row = 0; row <= rows; ++row)
    costs.of_rows.push_back(1 + 0.05F * static_cast<float>(std::max(0, row - 8)));
  return costs;
}

Engine fake_engine(const Sizes& sizes, const EngineOptions& options, const Harness& harness,
                   FakeRunner*& runner) {
  const int verified_rows = sizes.most_drafts > 0 ? std::min(sizes.max_rows, 24) : 0;
  const auto method = sizes.most_drafts > 0 ? std::make_shared<ReplyAsDraft>(harness, sizes) : nullptr;
  auto owned =
      std::make_unique<FakeRunner>(RunnerLimits{.pages = sizes.pages + 1,
                                                .max_rows = sizes.max_rows,
                                                .max_sequences = sizes.max_sequences,
                                                .max_model_len = sizes.max_model_len,
                                                .adapter_slots = sizes.adapter_slots,
                                                .device = "fake",
                                                .max_rows_while_decoding = sizes.max_rows_while_decoding,
                                                .tile_rows = sizes.tile_rows,
                                                .max_idle_pages = sizes.max_idle_pages,
                                                .windows = sizes.windows,
                                                .keeps_every_position = sizes.keeps_every_position,
                                                .has_blocks = sizes.has_blocks,
                                                .block_copies = sizes.block_copies,
                                                .max_verified_rows = verified_rows,
                                                .runs_beside_host = sizes.runs_beside_host,
                                                .costs = fake_costs(verified_rows, sizes.most_drafts)},
                                   method);
  runner = owned.get();
  runner->draft_of = [method](int slot, int index) { return method->draft_of(slot, index); };
  return EngineCore::wrap(
      std::make_unique<EngineCore>(std::move(owned), toy::kVocab, std::vector{toy::kEos}, options));
}

}  // namespace

Harness::Harness(const Sizes& sizes, const EngineOptions& options)
    : engine(fake_engine(sizes, options, *this, runner)) {}

void Harness::load_adapter(const std::string& name, const std::string& folder) {
  engine.load_adapter(name, folder);
  folders_[name] = folder;
}

RequestId Harness::add(Request request) {
  request.sampling.seed = request.sampling.seed.value_or(replies.size());
  const RequestId id = engine.add(request);  // A copy, so that the reference has a mask of its own.
  EXPECT_FALSE(replies.contains(id));
  replies[id].expected = toy::reply_to(request, folders_[request.adapter]);
  replies[id].expected_scores = toy::scores_of(request, folders_[request.adapter]);
  return id;
}

void Harness::step(int count) {
  for (int i = 0; i < count; ++i) {
    ++steps;
    for (Output& output : engine.step()) {
      Reply& reply = replies.at(output.request_id);
      ASSERT_FALSE(reply.last.finish_reason) << "an output came after the end";
      if (!output.prompt_logprobs.empty()) {
        ASSERT_TRUE(reply.tokens.empty()) << "scores came after the first output";
        reply.scores = output.prompt_logprobs;
      }
      if (output.token) {
        ASSERT_EQ(*output.token, reply.expected.at(reply.tokens.size())) << "request " << output.request_id;
        reply.tokens.push_back(*output.token);
      }
      reply.last = std::move(output);
      reply.ended_at_step = steps;
    }
  }
}

void Harness::finish() {
  constexpr int kHang = 100'000;
  for (int i = 0; i < kHang && engine.has_work() && !testing::Test::HasFailure(); ++i) step();
  ASSERT_FALSE(engine.has_work());
  for (const auto& [id, reply] : replies) {
    ASSERT_TRUE(reply.last.finish_reason) << "request " << id;
    if (reply.last.finish_reason == FinishReason::kError) {
      ASSERT_TRUE(expects_errors) << reply.last.error;
    } else if (reply.last.finish_reason != FinishReason::kCancelled) {
      ASSERT_EQ(reply.tokens, reply.expected) << "request " << id;
      ASSERT_TRUE(std::ranges::equal(reply.scores, reply.expected_scores, {}, &PromptLogprob::logprob))
          << "request " << id;
    }
  }
  const EngineStats stats = engine.stats();
  EXPECT_EQ(stats.running + stats.waiting + stats.pages_used, 0);
  int pages = runner->limits().keeps_every_position ? runner->limits().pages - 1 : 0;
  for (const WindowPool& pool : runner->limits().windows) pages += pool.pages - 1;
  EXPECT_EQ(stats.pages_free, pages);
}

const Harness::Reply& Harness::run(Request request) {
  const RequestId id = add(std::move(request));
  finish();
  return replies[id];
}

}  // namespace vdcores
