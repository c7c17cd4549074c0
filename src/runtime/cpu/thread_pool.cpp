#include "runtime/cpu/thread_pool.h"

#include <chrono>
#include <memory>
#include <system_error>
#include <tuple>
#include <utility>

#include "base/require.h"
#include "vdcores/error.h"

namespace vdcores::cpu {
namespace {

// Between two steps of a decode loop, falling asleep would cost more than the wait.
void wait_for_change(const std::atomic<uint32_t>& word, uint32_t old) {
  const auto sleep_at = std::chrono::steady_clock::now() + std::chrono::microseconds(500);
  while (word.load() == old && std::chrono::steady_clock::now() < sleep_at) std::this_thread::yield();
  word.wait(old);
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  workers_.reserve(threads);
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&ThreadPool::serve, this, thread);
  } catch (const std::system_error& error) {
    join_workers();
    refuse("only {} of {} threads could be started: {}", size(), threads, error.what());
  }
}

ThreadPool::~ThreadPool() {
  if (lost_its_workers()) {
    // The handles name no thread of this process, so they can be neither joined nor detached.
    std::ignore = std::make_unique<std::vector<std::thread>>(std::move(workers_)).release();
    return;
  }
  join_workers();
}

void ThreadPool::join_workers() {
  job_ = nullptr;
  ++round_;
  round_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(const std::function<void(int)>& job) {
  if (lost_its_workers())
    throw DeviceError(
        "the device's threads did not survive a fork; open it in this process, or start processes with "
        "spawn");
  job_ = &job;
  busy_ = workers_.size();
  ++round_;
  round_.notify_all();
  job(0);
  while (const uint32_t busy = busy_.load()) wait_for_change(busy_, busy);
}

void ThreadPool::serve(int thread) {
  for (uint32_t round = 0;; ++round) {
    wait_for_change(round_, round);
    if (job_ == nullptr) return;
    (*job_)(thread);
    --busy_;
    busy_.notify_one();
  }
}

}  // namespace vdcores::cpu
