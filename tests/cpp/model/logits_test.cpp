// Teacher-forced logits on every back end, against plain loops. The tolerance is twice the error that
// those loops make themselves in bf16.
#include "support/devices.h"
#include "support/engines.h"
#include "support/plain_model.h"

namespace vdcores::testing {
namespace {

class Logits : public DeviceTest {
 protected:
  void load(const TinyShape& shape, const EngineOptions& options = {}) {
    model_ = tiny_model(shape);
    engine_.reset();
    engine_.emplace(engine_on(std::move(backend_), model_, options));
    SetUp();
  }

  void expect_right(const std::vector<int>& lengths, int rows_per_step) {
    std::vector<std::vector<Token>> sequences;
    sequences.reserve(lengths.size());
    for (const int length : lengths) sequences.push_back(random_tokens(length, model_.config.vocab, ++seed_));
    const auto logits = engine_->logits(sequences, rows_per_step);
    for (size_t i = 0; i < sequences.size(); ++i) {
      const std::vector<float> exact = plain_logits(model_, sequences[i], Precision::kFloat);
      const double tolerance =
          2 * relative_error(plain_logits(model_, sequences[i], Precision::kBf16), exact);
      ASSERT_LT(tolerance, 0.1);
      EXPECT_LT(relative_error(logits[i], exact), tolerance)
          << "sequence " << i << " of " << lengths.size() << ", " << rows_per_step << " rows a step";
    }
  }

  /// One row a step across a page edge, eight rows of several sequences and of one, and a prompt.
  void expect_right_in_every_mode() {
    expect_right({18}, 1);
    expect_right({1, 2, 2, 2, 3, 3, 4, 4}, 1);
    expect_right({20}, 8);
    expect_right({70, 1, 9}, 32);
  }

  ModelSource model_;
  std::optional<Engine> engine_;
  uint64_t seed_ = 0;
};

TEST_P(Logits, LlamaWithAnOddVocabulary) {
  load({});
  expect_right_in_every_mode();
}

TEST_P(Logits, Qwen3WithHeadsOf128) {
  load({.family = "qwen3", .heads = 2, .kv_heads = 1, .head_dim = 128, .tied = true});
  expect_right_in_every_mode();
}

// A key that differs in its last bit may round to the next code, here as in the plain loops in bf16. Which
// keys do is chance, so the errors are those of all the sequences together.
TEST_P(Logits, ACacheInFp8) {
  for (const int head_dim : {32, 64, 128}) {
    load({.family = head_dim == 32 ? "llama" : "qwen3", .layers = 1, .head_dim = head_dim},
         {.kv_cache_dtype = "fp8"});
    for (const auto& [lengths, rows_per_step] :
         {std::pair{std::vector{18, 2, 3, 3, 4, 4, 5, 6}, 1}, {{129, 1, 9}, 32}}) {
      std::vector<std::vector<Token>> sequences;
      std::vector<float> got, exact, in_bf16, unrounded;
      const auto append = [](std::vector<float>& to, const std::vector<float>& more) {
        to.insert(to.end(), more.begin(), more.end());
      };
      for (const int length : lengths) {
        const auto& tokens = sequences.emplace_back(random_tokens(length, model_.config.vocab, ++seed_));
        append(exact, plain_logits(model_, tokens, Precision::kFloat, true));
        append(in_bf16, plain_logits(model_, tokens, Precision::kBf16, true));
        append(unrounded, plain_logits(model_, tokens, Precision::kFloat));
      }
      for (const auto& logits : engine_->logits(sequences, rows_per_step)) append(got, logits);
      EXPECT_LT(relative_error(got, exact), 2 * relative_error(in_bf16, exact))
          << head_dim << ", " << rows_per_step;
      EXPECT_LT(relative_error(got, exact), relative_error(got, unrounded))
          << head_dim << ", " << rows_per_step;
    }
  }
}

TEST_P(Logits, HiddenSizeOf576AndGroupsOfThree) {
  load({.hidden = 576, .inner = 208, .layers = 1, .heads = 9, .kv_heads = 3, .head_dim = 64});
  expect_right_in_every_mode();
}

TEST_P(Logits, GroupsOfSixteenAndHeadsOf80) {
  load({.layers = 1, .heads = 16, .kv_heads = 1, .head_dim = 80});
  expect_right_in_every_mode();
}

TEST_P(Logits, GroupsOfOneWithBiasesAndAWindow) {
  load({.heads = 3, .kv_heads = 3, .head_dim = 48, .bias = true, .window = 7});
  expect_right_in_every_mode();
}

TEST_P(Logits, ProductsLongerThanTheRings) {
  load({.hidden = 96, .inner = 4624, .layers = 1, .vocab = 2309}, {.schedule = "bulk_slots=3"});
  expect_right({2}, 1);
  expect_right({1, 1, 1, 1, 1}, 1);
  for (const int rows : {12, 18}) expect_right({rows}, rows);
}

TEST_P(Logits, EveryTileWidth) {
  load({.layers = 1}, {.max_num_seqs = 256, .max_num_batched_tokens = 256, .schedule = "narrow_rows=8"});
  for (const int rows : {16, 17, 64, 100, 256}) expect_right({rows}, rows);
}

TEST_P(Logits, NarrowProductsOfUpTo16Rows) {
  load({.hidden = 528, .inner = 208, .layers = 1, .bias = true});
  expect_right(std::vector(9, 2), 1);
  expect_right({16}, 16);
}

TEST_P(Logits, ANarrowProductThatIsCutAlongKAddsItsResidualOnce) {
  load({.inner = 528}, {.schedule = "[*.down_proj] narrow_rows=16 k_splits=2"});
  expect_right(std::vector(5, 2), 1);
}

// With an even number of cores, neighbours share x. Without a cut along k, tiles take their bias and addend.
TEST_P(Logits, PairedLoadsAndTilesThatAdd) {
  for (const auto& [schedule, format, rows] : {std::tuple{"cores=2,split=rows", "none", 260},
                                               {"cores=2,small_slots=1", "packed12", 70},
                                               {"cores=2,k_splits=2,tile=48", "none", 20}}) {
    SCOPED_TRACE(schedule);
    load({.hidden = 272, .inner = 144, .layers = 1, .vocab = 99, .bias = true},
         {.quantization = format, .max_num_seqs = 32, .max_num_batched_tokens = 512, .schedule = schedule});
    expect_right({rows}, rows);
  }
}

// Blocks between the window's start and the first query need no mask, and take another path. Their length
// depends on the size of a head and of a step.
TEST_P(Logits, BlocksOfAttentionThatAllQueriesSee) {
  for (const auto& [head_dim, slots, rows] :
       {std::tuple{64, 2, 128}, {128, 0, 128}, {128, 0, 256}, {64, 1, 128}}) {
    load({.layers = 1, .heads = 4, .kv_heads = 1, .head_dim = head_dim, .window = 170},
         {.max_num_seqs = 128,
          .max_num_batched_tokens = rows,
          .schedule = "bulk_slots=" + std::to_string(slots)});
    expect_right(rows == 128 ? std::vector{200} : std::vector{200, 1}, rows);
  }
}

TEST_P(Logits, WeightsInTwelveBits) {
  load({.bias = true}, {.quantization = "packed12"});
  expect_right_in_every_mode();
  expect_right(std::vector(11, 2), 1);
  expect_right(std::vector(19, 2), 1);
}

// Arenas that programs shared would go stale here.
TEST_P(Logits, BatchesOfEightThenOneThenEight) {
  load({.layers = 1});
  for (int round = 0; round < 2; ++round) {
    expect_right(std::vector(8, 1), 1);
    expect_right({1}, 1);
    expect_right({12}, 12);
  }
}

TEST_P(Logits, EverySchedule) {
  for (const char* schedule : {"run_ahead=0", "polled_links=0", "local_links=0",
                               "poll_early=1,ahead_in_flight=1", "bulk_copies=0,shared_kib=99", "cores=1",
                               "bulk_slots=1,small_slots=1", "narrow_rows=16,k_splits=2", "polled_rows=64"}) {
    SCOPED_TRACE(schedule);
    load({.hidden = 528, .inner = 64}, {.schedule = schedule});
    expect_right({2, 1, 1}, 1);
    expect_right({10}, 10);
  }
}

VD_TEST_ON_EVERY_DEVICE(Logits);

class LogitsOn188Sms : public Logits {
  void SetUp() override { backend_ = open(GetParam(), Machine::named("rtx-pro-6000")); }
};

TEST_P(LogitsOn188Sms, InDecodeAndInAPrompt) {
  load({.inner = 1552, .layers = 1, .vocab = 3011});  // more tiles than SMs
  expect_right({1, 1, 1, 1, 1}, 1);
  expect_right({12}, 12);
}

INSTANTIATE_TEST_SUITE_P(Emulator, LogitsOn188Sms, ::testing::Values(Device::kEmulator));

}  // namespace
}  // namespace vdcores::testing
