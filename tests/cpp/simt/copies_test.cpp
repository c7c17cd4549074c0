#include <gtest/gtest.h>

#include <array>

#include "simt/kernels.h"

namespace vdcores::emulator {
namespace {

using namespace ptx;

constexpr uint32_t kPoisoned = 0xFFFFFFFFU;
constexpr size_t kSlot = 128;  // an offset past the barriers

TEST(Copies, TheDestinationIsPoisonUntilTheWait) {
  const Quad source{1, 2, 3, 4};
  launch({.shared_bytes = 256}, [&] {
    Barrier* barrier = make_barrier(1);
    if (thread_index() != 0) return;
    auto* slot = shared_at<Quad>(kSlot);
    *slot = {};
    barrier_arrive_expect(barrier, sizeof source);
    bulk_copy(slot, &source, sizeof source, barrier, Eviction::kNormal);
    EXPECT_EQ(slot->w, kPoisoned);
    wait(barrier, 0);
    EXPECT_EQ(slot->w, 4U);
  });
}

TEST(Copies, LandOutOfOrder) {
  const uint64_t in_order = count_seeds([](uint64_t seed) {
    const Quad source{1, 2, 3, 4};
    bool first_landed = false;
    launch({.shared_bytes = 256, .seed = seed}, [&] {
      if (thread_index() != 0) return;
      auto* barriers = shared_at<Barrier>();
      auto* slots = shared_at<Quad>(kSlot);
      for (int i = 0; i < 2; ++i) {
        barrier_init(&barriers[i], 1);
        barrier_arrive_expect(&barriers[i], sizeof source);
        bulk_copy(&slots[i], &source, sizeof source, &barriers[i], Eviction::kFirst);
      }
      wait(&barriers[1], 0);
      first_landed = slots[0].x == 1;
      wait(&barriers[0], 0);
    });
    return first_landed;
  });
  EXPECT_GT(in_order, 0U);
  EXPECT_LT(in_order, kSeeds);
}

TEST(Copies, ReadTheirSourceAtAnyMomentInFlight) {
  const uint64_t read_early = count_seeds([](uint64_t seed) {
    Quad source{1, 1, 1, 1};
    uint32_t landed = 0;
    launch({.shared_bytes = 256, .seed = seed}, [&] {
      Barrier* barrier = make_barrier(1);
      if (thread_index() != 0) return;
      barrier_arrive_expect(barrier, sizeof source);
      bulk_copy(shared_at<Quad>(kSlot), &source, sizeof source, barrier, Eviction::kNormal);
      if (!barrier_test(barrier, 0)) source.x = 2;
      wait(barrier, 0);
      landed = shared_at<Quad>(kSlot)->x;
    });
    return landed == 1;
  });
  EXPECT_GT(read_early, 0U);
  EXPECT_LT(read_early, kSeeds);
}

TEST(Copies, AHoldKeepsThePhaseOpen) {
  const auto complete_on_wake = [](bool hold) {
    return count_seeds([=](uint64_t seed) {
      const Quad source{1, 2, 3, 4};
      bool complete = true;
      launch({.shared_bytes = 1024, .seed = seed}, [&] {
        Barrier* barrier = make_barrier(1);
        auto* slots = shared_at<Quad>(kSlot);
        async_copy(&slots[thread_index()], &source, Eviction::kNormal);
        if (hold) async_copy_hold(barrier);
        sync_warp();
        if (thread_index() == 0) barrier_arrive(barrier);
        wait(barrier, 0);
        complete &= slots[31 - thread_index()].y == 2;
        while (load_shared_relaxed(&slots[thread_index()].y) != 2) {
        }
      });
      return complete;
    });
  };
  EXPECT_EQ(complete_on_wake(true), kSeeds);
  EXPECT_LT(complete_on_wake(false), kSeeds);
}

// One warp fills a ring of two slots, and another reads it.
bool ring_delivers(uint64_t seed, bool release_after_reading) {
  constexpr uint32_t kChunks = 16;
  std::array<Quad, kChunks> source{};
  for (uint32_t i = 0; i < kChunks; ++i) source[i].x = i;
  bool delivered = true;
  launch({.threads = 64, .shared_bytes = 256, .seed = seed}, [&] {
    auto* full = shared_at<Barrier>();
    Barrier* empty = full + 2;
    auto* slots = shared_at<Quad>(kSlot);
    if (thread_index() < 4) barrier_init(full + thread_index(), 1);
    sync_threads(0, 64);
    for (uint32_t i = 0; i < kChunks; ++i) {
      const uint32_t slot = i % 2;
      const uint32_t parity = i / 2 % 2;
      if (thread_index() == 0) {
        wait(&empty[slot], parity ^ 1U);
        barrier_arrive_expect(&full[slot], sizeof(Quad));
        bulk_copy(&slots[slot], &source[i], sizeof(Quad), &full[slot], Eviction::kFirst);
      } else if (thread_index() >= 32) {
        wait(&full[slot], parity);
        sync_warp();
        if (!release_after_reading && thread_index() == 32) barrier_arrive(&empty[slot]);
        sync_warp();
        delivered &= slots[slot].x == i;
        sync_warp();
        if (release_after_reading && thread_index() == 32) barrier_arrive(&empty[slot]);
      }
    }
  });
  return delivered;
}

TEST(Copies, ASlotReleasedEarlyShows) {
  EXPECT_EQ(count_seeds([](uint64_t seed) { return ring_delivers(seed, true); }), kSeeds);
  EXPECT_LT(count_seeds([](uint64_t seed) { return ring_delivers(seed, false); }), kSeeds);
}

}  // namespace
}  // namespace vdcores::emulator
