// The device's side of declared state.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "engine/runner/sizing.h"
#include "engine/runner/state_memory.h"
#include "runtime/host_backend.h"
#include "support/plain_model.h"

namespace vdcores::testing {
namespace {

constexpr int64_t kGib = 1 << 30;

/// Half of its 80 GiB are free. It runs nothing, and copies at once.
class Card final : public HostBackend {
 public:
  Card() : HostBackend(Machine::named("h100"), {}) {}
  ~Card() override { shut_down(); }

  std::string description() const override { return "a card"; }
  bool is_gpu() const override { return true; }
  int64_t total_bytes() const override { return 80 * kGib; }
  int64_t free_bytes() const override { return 40 * kGib; }
  void copy_in_order(std::byte* to, const std::byte* from, int64_t bytes) override {
    upload(to, from, bytes);
  }
  double read_roof_ms(int64_t /*bytes*/) override { return 0; }

 private:
  void execute(int /*cores*/, const Frame& /*frame*/) override {}
};

SequenceState block(const char* name, int rows, int cols) {
  return {
      .name = name, .kind = SequenceState::Kind::kBlock, .dtype = DType::kF32, .cols = cols, .rows = rows};
}

/// Also checks that the state fills what `gpu_memory_utilization` leaves, unless an option bounds it.
RunnerLimits sized(const SequenceStates& states, const EngineOptions& options = {}) {
  RunnerLimits limits{.max_rows = 2048,
                      .max_sequences = options.max_num_seqs > 0 ? options.max_num_seqs : 256,
                      .max_model_len = 131072};
  choose_pool_sizes(tiny_model({}).config, states, options, Card(), limits);
  const StateCounts counts{limits.pages, limits.windows, 1 + limits.max_sequences + limits.block_copies};
  int64_t bytes = 0;
  for (const SequenceState& state : states) bytes += counts.layout_of(state).bytes();
  EXPECT_LE(bytes, 32 * kGib);
  if (options.kv_cache_tokens == 0 && limits.max_sequences > 1) {
    EXPECT_GT(bytes, 31 * kGib);
  }
  return limits;
}

TEST(PoolSizes, WindowsLeaveRoomForTheLongestSequence) {
  // With pools of one size, this model would have room for 38,000 tokens.
  SequenceStates states(50, {.cols = 8192, .window = 1024});
  states.resize(60, {.cols = 4096});
  const RunnerLimits limits = sized(states);
  EXPECT_GT(limits.pages, pages_for(limits.max_model_len));
  ASSERT_EQ(limits.windows.size(), 1);
  EXPECT_GT(limits.windows[0].pages, 20 * pages_in_window(1024));
  EXPECT_LT(sized(states, {.max_num_seqs = 1}).windows.at(0).pages, 700);
}

TEST(PoolSizes, AModelWithOnlyWindowsGivesThemAllTheRoom) {
  const SequenceStates states(32, {.cols = 2048, .window = 4096});
  EXPECT_FALSE(sized(states).keeps_every_position);
  EXPECT_EQ(sized(states, {.kv_cache_tokens = 160}).windows.at(0).pages, 11);
  EXPECT_THAT(sized(SequenceStates(32, {.cols = 2048, .window = 131072})).windows, ::testing::IsEmpty());
}

TEST(PoolSizes, LargeBlocksLowerOnlyTheDefaultNumberOfSequences) {
  SequenceStates states(48, block("", 48 * 128, 128));
  states.resize(64, {.cols = 2048});
  const RunnerLimits limits = sized(states);
  EXPECT_THAT(limits.max_sequences, ::testing::AllOf(::testing::Gt(64), ::testing::Lt(128)));
  EXPECT_GT(limits.block_copies, 16);
  EXPECT_EQ(sized(states, {.max_num_seqs = 128}).max_sequences, 128);
  EXPECT_EQ(sized(states, {.enable_prefix_caching = false}).block_copies, 0);
  EXPECT_THAT([&] { sized(SequenceStates(64, states[0]), {.max_num_seqs = 256}); },
              ::testing::ThrowsMessage<InputError>(::testing::HasSubstr("max_num_seqs=256")));
}

TEST(PoolSizes, ManySequencesLeaveCopiesForPrefixReuse) {
  SequenceStates states(48, block("", 48 * 128, 128));
  states.resize(64, {.cols = 2048});
  EXPECT_GT(sized(states, {.max_num_seqs = 160}).block_copies, 8);
  // They would fit the free memory, but not beside a KV cache within gpu_memory_utilization.
  EXPECT_THAT([&] { sized(states, {.max_num_seqs = 250}); },
              ::testing::ThrowsMessage<InputError>(
                  ::testing::ContainsRegex("max_num_seqs=250.*enough for 2[0-9]{2}")));
}

TEST(PoolSizes, BlocksGetTheRoomThatASmallKvCacheLeaves) {
  SequenceStates states(48, block("", 48 * 128, 128));
  states.resize(64, {.cols = 2048});
  EXPECT_GT(sized(states, {.kv_cache_tokens = 4096}).max_sequences, 160);
}

TEST(StateMemory, ZeroesSavesAndRestoresWholeBlocks) {
  Card card;
  const SequenceStates states = {block("small", 1, 4), block("large", 3, 8)};
  StateMemory memory(states, {.max_sequences = 2, .has_blocks = true, .block_copies = 1}, card, true);
  const auto values = [&](const SequenceState& state, int slot) {
    const size_t size = static_cast<size_t>(state.rows) * state.cols;
    return std::span(reinterpret_cast<float*>(memory.find(state.name)) + block_of_slot(slot) * size, size);
  };

  memory.prepare_blocks({{{.position = 0, .slot = 0}, {.position = 5, .slot = 1}}});
  for (const SequenceState& state : states) {
    EXPECT_TRUE(std::ranges::all_of(values(state, 0), [](float x) { return x == 0; }));
    EXPECT_TRUE(std::ranges::all_of(values(state, 1), [](float x) { return std::isnan(x); }));
    std::ranges::fill(values(state, 0), 7);
  }
  memory.save_blocks({{{.copy_to_save = 1, .slot = 0}}});
  memory.prepare_blocks({{{.position = 0, .slot = 0}, {.position = 16, .copy_to_restore = 1, .slot = 1}}});
  for (const SequenceState& state : states)
    EXPECT_TRUE(std::ranges::all_of(values(state, 1), [](float x) { return x == 7; }));
}

}  // namespace
}  // namespace vdcores::testing
