// Every row of a batch against plain loops over weights into which its adapter is merged. The tolerance
// is twice the error that those loops make themselves in bf16.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <future>
#include <list>

#include "lora/peft_folder.h"
#include "support/devices.h"
#include "support/engines.h"
#include "support/plain_model.h"
#include "support/same_bits.h"

namespace vdcores::testing {
namespace {

using Module = PeftFolder::Module;
using Names = std::vector<std::string>;

class AdaptedLogits : public DeviceTest {
 protected:
  void load(const TinyShape& shape, const EngineOptions& options = {}) {
    models_ = {{"", tiny_model(shape)}};
    engine_.reset();
    engine_.emplace(engine_on(std::move(backend_), models_[""], options));
    SetUp();
  }

  template <class... Arguments>
  void add(const std::string& name, const Arguments&... arguments) {
    const PeftFolder& folder = folders_.emplace_back(models_[""].config, arguments...);
    engine_->load_adapter(name, folder.path());
    models_[name] = folder.merged_into(models_[""]);
  }

  /// Adds adapters that are named after their places in the list.
  Names add_ranks(const std::vector<int>& ranks) {
    Names names;
    for (const int rank : ranks) add(names.emplace_back(std::to_string(names.size())), rank);
    return names;
  }

  void expect_right(const Names& adapters, int length, int rows_per_step) {
    std::vector<std::vector<Token>> sequences(adapters.size());
    for (auto& tokens : sequences) tokens = random_tokens(length, models_[""].config.vocab, ++seed_);
    const auto logits = engine_->logits(sequences, rows_per_step, adapters);
    for (size_t i = 0; i < sequences.size(); ++i) {
      SCOPED_TRACE(fmt::format("sequence {} of {} with adapter '{}', {} rows a step", i, sequences.size(),
                               adapters[i], rows_per_step));
      const ModelSource& model = models_[adapters[i]];
      const std::vector<float> exact = plain_logits(model, sequences[i], Precision::kFloat);
      const double tolerance = 2 * relative_error(plain_logits(model, sequences[i], Precision::kBf16), exact);
      EXPECT_LT(relative_error(logits[i], exact), tolerance);
      if (adapters[i].empty()) continue;
      EXPECT_GT(relative_error(plain_logits(models_[""], sequences[i], Precision::kFloat), exact),
                5 * tolerance);
    }
  }

  std::list<PeftFolder> folders_;
  std::map<std::string, ModelSource> models_;
  std::optional<Engine> engine_;
  uint64_t seed_ = 0;
};

TEST_P(AdaptedLogits, EightAdaptersInOneBatch) {
  load({.layers = 1}, {.quantization = "packed12"});
  const Names names = add_ranks(std::vector(8, 16));
  expect_right(names, 3, 1);
  expect_right(names, 3, 3);
}

TEST_P(AdaptedLogits, MixedRanksBesideTheBaseModel) {
  load({.bias = true}, {.max_num_batched_tokens = 64});
  add_ranks({1, 24, 64});
  expect_right({"0"}, 3, 1);
  expect_right({"", "2"}, 3, 1);
  expect_right({"1", "", "0", "1", "2"}, 3, 1);
  expect_right({"2", "", "0", "1", "2", ""}, 7, 7);
  expect_right({"", "1"}, 20, 20);
}

TEST_P(AdaptedLogits, AreTheSameBitsInAnyBatchIfDeterministic) {
  load({.inner = 528, .layers = 1}, {.deterministic = true});
  const Names names = add_ranks({24, 8, 40});
  expect_same_bits_in_any_batch(*engine_, 20, names[0], {names[1], "", names[2]});
  expect_same_bits_in_any_batch(*engine_, 20, "", names);
}

TEST_P(AdaptedLogits, TheLargestRank) {
  load({.family = "qwen3", .layers = 1, .heads = 3, .kv_heads = 3, .head_dim = 48});
  const Names names = add_ranks({256, 8});
  expect_right(names, 3, 1);
  expect_right(names, 6, 6);
}

TEST_P(AdaptedLogits, SubsetsPatternsAndRankStabilization) {
  load({});
  add("subset", R"("r": 4, "lora_alpha": 8)", [](const std::string& name) {
    const bool is_in = name.ends_with("v_proj") || name.ends_with("0.mlp.up_proj");
    return Module{is_in ? 4 : 0, 2};
  });
  add("patterns",
      R"("r": 4, "lora_alpha": 8, "use_rslora": true, "rank_pattern": {"1.self_attn.[qk]_proj": 36, "proj": 9},
         "alpha_pattern": {"^model.layers.0.mlp.down_proj": 1.5})",
      [](const std::string& name) {
        if (name.ends_with("1.self_attn.q_proj") || name.ends_with("1.self_attn.k_proj"))
          return Module{36, 8.0F / 6};
        return Module{4, name.ends_with("0.mlp.down_proj") ? 0.75F : 4};
      });
  expect_right({"subset"}, 3, 1);
  expect_right({"subset"}, 9, 9);
  expect_right({"patterns", "subset"}, 3, 1);
  expect_right({"subset", "patterns"}, 9, 9);
}

TEST_P(AdaptedLogits, ProductsOfManyChunks) {
  load({.hidden = 592, .inner = 1552, .layers = 1}, {.schedule = "bulk_slots=3"});
  const Names names = add_ranks({16, 80});
  expect_right(names, 2, 1);
  expect_right(names, 5, 5);
}

// A rank of 8 that follows one of 64 in a slot must not see what is left of it.
TEST_P(AdaptedLogits, EvictionAndReload) {
  load({.layers = 1}, {.max_loras = 2});
  add_ranks({64, 40, 8});
  for (const Names& names : {Names{"0", "1"}, Names{"2", "1"}, Names{"0", "2"}, Names{"1"}})
    expect_right(names, 3, 1);
  engine_->unload_adapter("1");
  add("1", 5);
  expect_right({"1", "0"}, 3, 1);
}

TEST_P(AdaptedLogits, LoadingWhileStepsRun) {
  load({.layers = 1});
  add("first", 8);
  const PeftFolder late(models_[""].config, 72);
  models_["late"] = late.merged_into(models_[""]);
  std::future<void> loading =
      std::async(std::launch::async, [&] { engine_->load_adapter("late", late.path()); });
  expect_right({"first", ""}, 4, 1);
  loading.get();
  expect_right({"first", "late"}, 3, 1);
}

// Its values are finite, so it loads. Prompts of one token take a narrow step, and those of five a wide one.
TEST_P(AdaptedLogits, AnAdapterThatOverflowsEndsOnlyItsOwnRequest) {
  load({}, {.enable_prefix_caching = false});
  add("sound", 8);
  add("twin", 8);
  PeftFolder huge(models_[""].config, 8);
  for (auto& [name, tensor] : huge.tensors()) std::ranges::fill(tensor.values, bf16(1e30F));
  huge.write_tensors();
  engine_->load_adapter("huge", huge.path());

  const auto generate = [&](const std::string& last, int prompt_tokens) {
    const Names adapters{"", "sound", last};
    engine_->logits({{1}, {1}, {1}}, 1, adapters);  // into their slots, so that they start in one step
    const std::vector<Token> prompt = random_tokens(prompt_tokens, models_[""].config.vocab, 1);
    const SamplingParams greedy{.max_tokens = 2, .temperature = 0, .ignore_eos = true};
    std::vector<Request> requests;
    for (const std::string& adapter : adapters) requests.push_back({prompt, greedy, adapter});
    return replies_to(*engine_, requests);
  };
  for (const int prompt_tokens : {1, 5}) {
    const auto expected = generate("twin", prompt_tokens), got = generate("huge", prompt_tokens);
    for (const int row : {0, 1}) {
      ASSERT_EQ(got[row].size(), 2);
      for (const int step : {0, 1}) EXPECT_EQ(got[row][step].logprob, expected[row][step].logprob);
    }
    ASSERT_EQ(got[2].size(), 1);
    EXPECT_THAT(got[2][0].error, ::testing::HasSubstr("logits are not finite"));
    EXPECT_FALSE(got[2][0].token || got[2][0].device_fault);
  }
}

TEST_P(AdaptedLogits, EverySchedule) {
  for (const char* schedule :
       {"run_ahead=0", "polled_links=0", "local_links=0", "poll_early=1,ahead_in_flight=1",
        "bulk_copies=0,shared_kib=99", "cores=1", "bulk_slots=1,small_slots=1", "narrow_rows=16,k_splits=2",
        "polled_rows=64", "fold_gates=0,merge_siblings=0"}) {
    SCOPED_TRACE(schedule);
    load({.hidden = 272, .inner = 64, .layers = 1}, {.schedule = schedule});
    const Names names = add_ranks({8, 32});
    expect_right(names, 2, 1);
    expect_right(names, 8, 8);
  }
}

VD_TEST_ON_EVERY_DEVICE(AdaptedLogits);

}  // namespace
}  // namespace vdcores::testing
