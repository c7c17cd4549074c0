#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <stdexcept>
#include <string>

#include "emulator_runtime/fiber.h"
#include "simt/kernels.h"

namespace vdcores::emulator {
namespace {

using namespace ptx;
using testing::HasSubstr;

constexpr Grid kGrid{.threads = 64, .shared_bytes = 256, .seed = 7};
constexpr std::array<Quad, 4> kSource{};

std::string error_of(const std::function<void()>& kernel, const Grid& grid = kGrid) {
  try {
    launch(grid, kernel);
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "no error";
}

/// Runs `use` in one thread, on a barrier that takes one arrival.
std::string error_with_barrier(const std::function<void(Barrier*)>& use) {
  return error_of([&] {
    Barrier* barrier = make_barrier(1, kGrid.threads);
    if (thread_index() == 0) use(barrier);
  });
}

std::string error_of_copy(size_t to, const void* from, uint32_t bytes, uint32_t expected) {
  return error_with_barrier([=](Barrier* barrier) {
    barrier_arrive_expect(barrier, expected);
    bulk_copy(shared_memory() + to, from, bytes, barrier, Eviction::kNormal);
    wait(barrier, 0);
  });
}

TEST(Misuse, Addresses) {
  uint32_t global = 0;
  EXPECT_THAT(error_of([] { load_matrices(shared_memory() + 8); }),
              HasSubstr("offset 8 is not aligned to 16"));
  EXPECT_THAT(error_of([] { load_matrices_transposed(shared_memory() + 256); }), HasSubstr("are outside"));
  EXPECT_THAT(error_of([&] { store_shared_release(&global, 1); }), HasSubstr("are outside"));
  EXPECT_THAT(error_of([] { load_relaxed(shared_at<uint32_t>()); }), HasSubstr("not in global memory"));
  EXPECT_THAT(error_of([] { async_copy(shared_memory(), &kSource[0].y, Eviction::kNormal); }),
              HasSubstr("not aligned to 16"));
}

TEST(Misuse, Copies) {
  EXPECT_EQ(error_of_copy(224, kSource.data(), 32, 32), "no error");
  EXPECT_THAT(error_of_copy(240, kSource.data(), 32, 32), HasSubstr("32 bytes at offset 240 are outside"));
  EXPECT_THAT(error_of_copy(24, kSource.data(), 32, 32), HasSubstr("offset 24 is not aligned"));
  EXPECT_THAT(error_of_copy(16, nullptr, 32, 32), HasSubstr("not in global memory"));
  EXPECT_THAT(error_of_copy(16, kSource.data(), 24, 24), HasSubstr("not a positive multiple of 16"));
  EXPECT_THAT(error_of_copy(16, kSource.data(), 32, 16), HasSubstr("more bytes than it expected"));
  EXPECT_THAT(error_of_copy(0, kSource.data(), 32, 32), HasSubstr("overwritten"));
  EXPECT_THAT(error_with_barrier(
                  [](Barrier*) { async_copy(shared_at<Quad>(16), kSource.data(), Eviction::kNormal); }),
              HasSubstr("exits with 1 copies in flight"));
}

TEST(Misuse, MemoryBarriers) {
  EXPECT_THAT(error_of([] { barrier_arrive(shared_at<Barrier>(8)); }),
              HasSubstr("offset 8 of block 0 is uninitialised"));
  EXPECT_THAT(error_of([] { barrier_init(shared_at<Barrier>(), 0); }), HasSubstr("0 arrivals is outside"));
  EXPECT_THAT(error_with_barrier([](Barrier* barrier) { barrier_test(barrier, 2); }), HasSubstr("parity 2"));
  EXPECT_THAT(error_with_barrier([](Barrier* barrier) { barrier_arrive_expect(barrier, 1U << 20); }),
              HasSubstr("overflows its count of bytes"));
  EXPECT_THAT(error_with_barrier([](Barrier* barrier) {
                barrier_arrive_expect(barrier, 16);
                barrier_arrive(barrier);
              }),
              HasSubstr("too many arrivals"));
}

TEST(Misuse, Collectives) {
  EXPECT_THAT(error_of([] { thread_index() == 3 ? sync_warp() : static_cast<void>(any_lane(true)); }),
              HasSubstr("while other lanes of its warp are in"));
  EXPECT_THAT(error_of([] { sync_threads(thread_index() % 2, 64); }), HasSubstr("while lane"));
  EXPECT_THAT(error_of([] { sync_threads(16, 64); }), HasSubstr("no named barrier 16"));
  EXPECT_THAT(error_of([] { sync_threads(0, 48); }), HasSubstr("not whole warps"));
  EXPECT_THAT(error_of([] {
                thread_index() < 32 ? sync_threads(0, 64) : static_cast<void>(sync_threads_any(0, 64, true));
              }),
              HasSubstr("while another warp is in"));
}

TEST(Misuse, ADeadlockSaysWhoWaitsForWhat) {
  EXPECT_THAT(error_of([] { sync_threads(thread_index() / 32, 64); }),
              HasSubstr("block 0, warp 1 waits at named barrier 1, which has 32 of 64 threads"));
  EXPECT_THAT(error_of([] {
                if (thread_index() != 4) sync_warp();
              }),
              HasSubstr("warp 0 waits in sync_warp for lanes 0x00000010, which have exited"));
}

[[gnu::noinline]] void fill_a_whole_stack() {
  volatile char frame[kStackBytes];
  for (volatile char& byte : frame) byte = 0;
}

TEST(Misuse, AStackOverflow) {
  const auto kernel = [] {
    if (thread_index() != 1) return;
    sleep_ns(1'000'000);  // until the thread whose stack lies below has exited
    fill_a_whole_stack();
  };
  EXPECT_THAT(error_of(kernel), HasSubstr("thread 1): overflowed its stack"));
}

TEST(Misuse, Launches) {
  EXPECT_THAT(error_of([] {}, {.threads = 40}), HasSubstr("whole warps"));
  EXPECT_THAT(error_of([] { launch({}, [] {}); }), HasSubstr("cannot launch another"));
  EXPECT_THROW(thread_index(), std::runtime_error);
}

TEST(Misuse, AnErrorNamesTheSeedAndTheThread) {
  EXPECT_THAT(error_of([] {
                if (thread_index() == 33) load_relaxed(static_cast<const Quad*>(nullptr));
              }),
              HasSubstr("(seed 7, block 0, thread 33): load_relaxed"));
}

TEST(Misuse, AnExceptionLeavesTheLaunchAndTheNextOneWorks) {
  const auto kernel = [] {
    sync_warp();
    if (thread_index() == 5) throw std::out_of_range("from a thread");
    sync_threads(0, 64);
  };
  EXPECT_THROW(launch(kGrid, kernel), std::out_of_range);
  EXPECT_EQ(error_of([] { sync_threads(0, 64); }), "no error");
}

}  // namespace
}  // namespace vdcores::emulator
