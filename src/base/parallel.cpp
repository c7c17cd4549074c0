#include "base/parallel.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <vector>

namespace vdcores {

void parallel_for(size_t count, const std::function<void(size_t)>& work,
                  const std::function<void(size_t)>& report, size_t most_threads) {
  std::vector<std::promise<void>> results(count);
  std::vector<std::future<void>> outcomes;
  outcomes.reserve(count);
  for (std::promise<void>& result : results) outcomes.push_back(result.get_future());

  std::atomic<size_t> next = 0;
  const auto serve = [&] {
    for (size_t i = next++; i < count; i = next++) {
      try {
        work(i);
        results[i].set_value();
      } catch (...) {
        results[i].set_exception(std::current_exception());
      }
    }
  };
  std::vector<std::future<void>> threads;  // their destructors wait
  const size_t wanted =
      std::min({count, most_threads, std::max<size_t>(1, std::thread::hardware_concurrency())});
  try {
    while (threads.size() < wanted) threads.push_back(std::async(std::launch::async, serve));
    for (size_t i = 0; i < count; ++i) {
      outcomes[i].get();
      if (report) report(i);
    }
  } catch (...) {
    next = count;
    throw;
  }
}

}  // namespace vdcores
