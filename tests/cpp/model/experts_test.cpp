// What the engine knows of a model's experts. tests/python/test_experts.py has their logits.
#include <gmock/gmock.h>

#include "checkpoint/json_value.h"
#include "runtime/host_backend.h"
#include "support/devices.h"
#include "support/engines.h"
#include "support/plain_model.h"

namespace vdcores::testing {
namespace {

class ServedExperts : public DeviceTest {
 protected:
  static constexpr int kLayers = 2, kChosen = 2, kExpertBytes = 3 * 64 * 32 * 2;

  static ModelSource small_mixtral() {
    const auto* text =
        R"({"model_type": "mixtral", "hidden_size": 64, "intermediate_size": 32, "vocab_size": 101,
        "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 64})";
    return {parse_config(JsonValue::parse(text, "config")), std::make_shared<RandomWeights>()};
  }

  void open_engine(const ModelSource& model, bool deterministic = false) {
    const EngineOptions options{.quantization = "none",
                                .max_num_seqs = 16,
                                .max_num_batched_tokens = 32,
                                .kv_cache_tokens = 1024,
                                .deterministic = deterministic,
                                .speculative_config = {"none"}};
    auto core = std::make_unique<EngineCore>(make_runner(model, options, std::move(backend_)),
                                             model.config.vocab, std::vector<int>{}, options);
    runner_ = &core->runner();
    engine_.emplace(EngineCore::wrap(std::move(core)));
    SetUp();
  }

  static Request request_of(std::vector<Token> prompt) {
    return {.prompt_token_ids = std::move(prompt), .sampling = {.max_tokens = 2, .temperature = 0}};
  }

  Runner* runner_ = nullptr;
  std::optional<Engine> engine_;
};

// On a GPU, none of these sizes but the first fills its program.
TEST_P(ServedExperts, CountsEachChosenExpertOnceAndNoneForPadding) {
  open_engine(small_mixtral());
  for (const int batch : {1, 3, 9}) {
    replies_to(*engine_, std::vector(batch, request_of({7})));
    const ExpertUse use = runner_->take_expert_use(batch).value_or(ExpertUse{});
    EXPECT_EQ(use.distinct, kChosen) << batch;
    EXPECT_EQ(use.bytes, kLayers * kChosen * kExpertBytes) << batch;
  }
  replies_to(*engine_, {request_of({7}), request_of({8}), request_of({9})});
  const ExpertUse use = runner_->take_expert_use(3).value_or(ExpertUse{});
  EXPECT_THAT(use.distinct, ::testing::AllOf(::testing::Gt(2 * kChosen), ::testing::Le(3 * kChosen)));
  EXPECT_NEAR(use.uniform, 5.814, 1e-3);
}

TEST_P(ServedExperts, ACachedPrefixGivesTheSameReply) {
  open_engine(small_mixtral(), true);
  const Request request = request_of(random_tokens(20, 101, 1));
  const Output first = replies_to(*engine_, {request}).front().back(),
               again = replies_to(*engine_, {request}).front().back();
  EXPECT_EQ(again.cached_tokens, kPageTokens);
  EXPECT_EQ(std::pair(again.token, again.logprob), std::pair(first.token, first.logprob));
}

VD_TEST_ON_EVERY_DEVICE(ServedExperts);

// Only on many cores are some idle beside the router. With several rows, those rehearse.
TEST(ExpertsOnManyCores, GiveTheLogitsOfFew) {
  const auto* text =
      R"({"model_type": "mixtral", "hidden_size": 64, "intermediate_size": 48, "vocab_size": 101,
      "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 4})";
  const ModelSource model{parse_config(JsonValue::parse(text, "config")), std::make_shared<RandomWeights>()};
  Engine few = engine_on(open(Device::kCpu), model),
         many = engine_on(open(Device::kEmulator, small_gpu(16)), model, {.quantization = "packed12"});
  const std::vector<std::vector<Token>> lone = {{7}}, three = {{7}, {8}, {9}};
  for (const auto& sequences : {lone, three}) {
    const auto expected = few.logits(sequences, 1), got = many.logits(sequences, 1);
    for (size_t index = 0; index < got.size(); ++index)
      EXPECT_LT(relative_error(got[index], expected[index]), 0.01) << index << " of " << got.size();
  }
}

class RandomRouters : public ServedExperts {};

// The shape is made narrow, and keeps its depth, in which routing would collapse.
TEST_P(RandomRouters, ChooseAlmostUniformlyEvenWithinAPrompt) {
  constexpr int kRows = 32;
  ModelSource model = open_model("gpt-oss-20b");
  ModelConfig& config = model.config;
  config.hidden = 128, config.inner = 32, config.heads = 2, config.kv_heads = 1, config.vocab = 1000;
  const auto share_of_uniform = [&] {
    open_engine(model);
    replies_to(*engine_, {{.prompt_token_ids = random_tokens(4 * kRows, config.vocab, 1),
                           .sampling = {.max_tokens = 1}}});
    const ExpertUse use = runner_->take_expert_use(kRows).value_or(ExpertUse{});
    return use.distinct / use.uniform;
  };
  EXPECT_NEAR(share_of_uniform(), 1, 0.05);
  model.weights = std::make_shared<RandomWeights>();
  EXPECT_LT(share_of_uniform(), 0.9);
}

INSTANTIATE_TEST_SUITE_P(Cpu, RandomRouters, ::testing::Values(Device::kCpu));

/// It has no kernel, and no memory behind its size.
class CardOfSize final : public HostBackend {
 public:
  explicit CardOfSize(int64_t gib) : HostBackend(Machine::named("h100"), {}), bytes_(gib << 30) {}
  ~CardOfSize() override { shut_down(); }

  std::string description() const override { return "the card"; }
  bool is_gpu() const override { return true; }
  int64_t total_bytes() const override { return bytes_; }
  Buffer allocate(int64_t /*bytes*/) override { throw Error("it has begun to load"); }
  double read_roof_ms(int64_t /*bytes*/) override { return 0; }

 private:
  void execute(int /*cores*/, const Frame& /*frame*/) override {}

  int64_t bytes_;
};

TEST(TooLargeAModel, IsRefusedWithAFormatThatWouldFit) {
  const auto refusal = [](const char* shape, int gib, const char* quantization = "none",
                          const char* draft = "") -> std::string {
    const ModelSource model = open_model(shape);
    try {
      make_runner(model, {.quantization = quantization, .speculative_config = {.model = draft}},
                  std::make_unique<CardOfSize>(gib));
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  };
  using ::testing::HasSubstr;
  EXPECT_THAT(
      refusal("qwen3-30b-a3b", 40),
      HasSubstr("take 58235 MiB in bf16, and the card has 40960 MiB, of which "
                "gpu_memory_utilization=0.9 and the programs leave them 33966; with quantization 'fp8'"));
  // These weights would fit, and leave nothing for the KV cache.
  EXPECT_THAT(
      refusal("qwen3-30b-a3b", 45, "packed12"),
      ::testing::ContainsRegex("in packed12, .*gpu_memory_utilization=0.9 .*; with quantization 'fp8'"));
  EXPECT_EQ(refusal("qwen3-30b-a3b", 45, "fp8"), "it has begun to load");
  EXPECT_THAT(refusal("qwen3-30b-a3b", 45, "fp8", "qwen3-8b"), HasSubstr("in fp8 beside the draft's"));
  EXPECT_THAT(refusal("qwen3-30b-a3b", 24), HasSubstr("a checkpoint in int4"));
  EXPECT_THAT(refusal("gpt-oss-120b", 48), HasSubstr("no format would"));
  EXPECT_EQ(refusal("gpt-oss-120b", 78), "it has begun to load");
}

}  // namespace
}  // namespace vdcores::testing
