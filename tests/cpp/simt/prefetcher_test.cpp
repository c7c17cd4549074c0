#include "runtime/cuda/prefetcher.h"

#include <gmock/gmock.h>

#include "emulator_runtime/simt.h"
#include "ops/linear/linear.h"
#include "support/devices.h"
#include "support/rig.h"
#include "support/small_graphs.h"

namespace vdcores::emulator {
namespace {

using ::testing::ElementsAre;

constexpr uint32_t kChunk = 1024, kPitch = 10'000, kCyclesPerKib = 4000;

/// Two segments of two chunks each.
code::Load weights_at(uint64_t address) {
  return {.address = address,
          .pitch = kPitch,
          .segment_bytes = 2 * kChunk,
          .piece_bytes = kChunk,
          .segments = 2,
          .chunk_segments = 1,
          .barrier = code::kNoBarrier};
}

class Prefetching : public ::testing::Test {
 protected:
  Prefetching() {
    loads_[1].barrier = 0;
    loads_[2].flags = code::Load::kIndexed;
    loads_[3].link = Link::kCounter;
    on_prefetch = [this](const void* from) { sent_.push_back(reinterpret_cast<uintptr_t>(from)); };
  }
  ~Prefetching() override { on_prefetch = nullptr; }

  void on_a_thread(const std::function<void()>& body) const {
    launch({}, [&] {
      if (ptx::thread_index() == 0) body();
    });
  }

  /// What is sent while the flow stands before the second chunk of a load, for that long.
  std::vector<uintptr_t> sent_while_waiting(uint32_t index, uint32_t cycles = 20 * kCyclesPerKib) {
    gpu::ChunkWalk next(frame_, loads_[index], only_run(loads_[index]));
    next.advance();
    prefetcher_.enter(loads_[index]);
    for (const uint32_t began = ptx::cycle_count(); ptx::cycle_count() - began < cycles; ptx::sleep_ns(50))
      if (prefetcher_.may_lead_further()) prefetcher_.step(index, next);
    return std::exchange(sent_, {});
  }

  std::vector<uintptr_t> sent_;
  std::array<code::Load, 5> loads_ = {weights_at(100'000), weights_at(200'000), weights_at(300'000),
                                      weights_at(400'000), weights_at(500'000)};
  Frame frame_{.loads = loads_.data(), .prefetched = 5, .cycles_per_kib = kCyclesPerKib};
  gpu::Prefetcher prefetcher_{frame_, {0, 5}};
};

TEST_F(Prefetching, GoesOnToTheNextLoadThatIsKnownAndSendsNothingTwice) {
  on_a_thread([&] {
    EXPECT_THAT(sent_while_waiting(0), ElementsAre(110'000, 101'024, 111'024, 500'000, 510'000));
    for (int chunk = 0; chunk < 3; ++chunk) prefetcher_.follow();
    EXPECT_THAT(sent_while_waiting(2), ElementsAre(501'024, 511'024));
  });
}

TEST_F(Prefetching, PassesOverALoadThatIsNotKnown) {
  on_a_thread([&] {
    EXPECT_THAT(sent_while_waiting(2), ElementsAre(500'000, 510'000, 501'024, 511'024));
    for (int chunk = 0; chunk < 4; ++chunk) prefetcher_.follow();
    EXPECT_TRUE(prefetcher_.leads());
  });
}

TEST_F(Prefetching, KeepsThePaceOfMemory) {
  on_a_thread([&] { EXPECT_THAT(sent_while_waiting(0, kCyclesPerKib * 5 / 2), ::testing::SizeIs(3)); });
}

// The second product's weights fill its core's ring while the first is at work on another.
TEST_F(Prefetching, IsWhatABulkFlowDoesWhileItsRingIsFull) {
  const auto backend = testing::open(testing::Device::kEmulator, testing::small_gpu(2));
  const auto chunks_sent = [&](const std::string& schedule) {
    Graph graph(backend->machine(), Schedule::parse(schedule + " [first] sms=0 [second] sms=1"));
    const Value first = linear(graph, "first", testing::bf16_input(graph, "x", 1, 4096),
                               testing::weight(graph, "a", 64, 4096));
    testing::output(graph, "y", linear(graph, "second", first, testing::weight(graph, "b", 256, 64)));
    testing::Rig(*backend, graph).run();
    return std::exchange(sent_, {});
  };
  std::vector<uintptr_t> sent = chunks_sent("bulk_slots=2");
  std::ranges::sort(sent);
  EXPECT_GT(sent.size(), 4);
  EXPECT_EQ(std::ranges::adjacent_find(sent), sent.end());
  EXPECT_THAT(chunks_sent("bulk_slots=2 prefetch=0"), ::testing::IsEmpty());
}

}  // namespace
}  // namespace vdcores::emulator
