#include <gtest/gtest.h>

#include <algorithm>
#include <thread>
#include <vector>

#include "simt/kernels.h"

namespace vdcores::emulator {
namespace {

using namespace ptx;

std::vector<int> order_of_threads(uint64_t seed) {
  std::vector<int> order;
  launch({.blocks = 3, .threads = 64, .seed = seed}, [&] {
    sync_threads(0, 64);
    order.push_back(block_index() * 64 + thread_index());
  });
  return order;
}

TEST(Threads, EachRunsOnce) {
  std::vector<int> order = order_of_threads(1);
  std::ranges::sort(order);
  ASSERT_EQ(order.size(), 192U);
  for (int i = 0; i < 192; ++i) EXPECT_EQ(order[i], i);
}

TEST(Threads, TheSeedFixesTheOrder) {
  std::vector<int> on_another_thread;
  std::thread other([&] { on_another_thread = order_of_threads(1); });
  const std::vector<int> order = order_of_threads(1);
  other.join();
  EXPECT_EQ(order, on_another_thread);
  EXPECT_EQ(order, order_of_threads(1));
  EXPECT_NE(order, order_of_threads(2));
}

TEST(Threads, SharedMemoryIsAlignedPoisonedAndPerBlock) {
  launch({.blocks = 2, .shared_bytes = 132}, [] {
    EXPECT_EQ(reinterpret_cast<uintptr_t>(shared_memory()) % 128, 0U);
    EXPECT_EQ(*shared_at<uint32_t>(128), 0xFFFFFFFFU);
    sync_warp();
    *shared_at<int>(128) = block_index();
    sleep_ns(10'000);
    EXPECT_EQ(*shared_at<int>(128), block_index());
  });
}

TEST(Threads, ShufflesAndVotes) {
  launch({.threads = 64}, [] {
    const auto me = static_cast<uint32_t>(thread_index());
    EXPECT_EQ(shuffle(me, 5), me / 32 * 32 + 5);
    EXPECT_EQ(shuffle(me, thread_index() + 1), me / 32 * 32 + (me + 1) % 32);
    EXPECT_EQ(shuffle_xor(me, 9), me ^ 9U);
    EXPECT_EQ(any_lane(me == 40), me >= 32);
    EXPECT_EQ(largest_of_lanes(me ^ 9U), me / 32 * 32 + 31);
  });
}

TEST(Threads, NamedBarriersAreIndependent) {
  launch({.threads = 128}, [] {
    const int half = thread_index() / 64;
    EXPECT_EQ(sync_threads_any(1 + half, 64, thread_index() == 100), half == 1);
    EXPECT_FALSE(sync_threads_any(1 + half, 64, false));
  });
}

TEST(Threads, AMissingSyncShows) {
  const auto sees_neighbour = [](int distance, void (*sync)()) {
    return count_seeds([=](uint64_t seed) {
      bool seen = true;
      launch({.threads = 64, .shared_bytes = 256, .seed = seed}, [&] {
        shared_at<int>()[thread_index()] = 1;
        sync();
        if (thread_index() == 0) seen = shared_at<int>()[distance] == 1;
      });
      return seen;
    });
  };
  EXPECT_LT(sees_neighbour(1, [] {}), kSeeds);
  EXPECT_EQ(sees_neighbour(1, sync_warp), kSeeds);
  EXPECT_LT(sees_neighbour(32, sync_warp), kSeeds);
  EXPECT_EQ(sees_neighbour(32, [] { sync_threads(0, 64); }), kSeeds);
}

TEST(Threads, AFlagRaisedBeforeItsDataShows) {
  const auto sees_data = [](bool data_first) {
    return count_seeds([=](uint64_t seed) {
      uint32_t flag = 0;
      uint32_t data = 0;
      bool always = true;
      launch({.blocks = 2, .seed = seed}, [&] {
        if (thread_index() != 0) return;
        for (uint32_t step = 1; step <= 8; ++step) {
          if (block_index() == 0) {
            if (data_first) data = step;
            add_release(&flag, 1);
            data = step;
          } else {
            while (load_relaxed(&flag) < step) {
            }
            always &= data >= step;
          }
        }
      });
      return always;
    });
  };
  EXPECT_EQ(sees_data(true), kSeeds);
  EXPECT_LT(sees_data(false), kSeeds);
}

TEST(Threads, AWholeCardIsResidentAtOnce) {
  constexpr uint32_t kBlocks = 132;
  uint32_t arrived = 0;
  uint32_t winner = 0;
  int winners = 0;
  launch({.blocks = kBlocks, .threads = 384}, [&] {
    if (thread_index() == 0) {
      add_release(&arrived, 1);
      while (load_relaxed(&arrived) < kBlocks) {
      }
      if (compare_and_swap_relaxed(&winner, 0, block_index() + 1) == 0) ++winners;
    }
    sync_threads(0, 384);
  });
  EXPECT_EQ(winners, 1);
}

TEST(Time, PollingReachesADistantDeadlineInFewPolls) {
  constexpr uint64_t kDeadlineNs = 1'000'000'000;
  const uint32_t never_set = 0;
  int polls = 0;
  launch({}, [&] {
    if (thread_index() != 0) return;
    while (load_relaxed(&never_set) == 0 && global_time_ns() < kDeadlineNs) ++polls;
  });
  EXPECT_GT(polls, 1000);
  EXPECT_LT(polls, 50'000);
}

TEST(Time, TryWaitGivesUp) {
  launch({.shared_bytes = 8}, [] {
    Barrier* barrier = make_barrier(1);
    EXPECT_TRUE(barrier_try_wait(barrier, 1));
    const uint64_t start = global_time_ns();
    EXPECT_FALSE(barrier_try_wait(barrier, 0));
    EXPECT_GT(global_time_ns() - start, 500U);
  });
}

}  // namespace
}  // namespace vdcores::emulator
