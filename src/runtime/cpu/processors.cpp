#include "runtime/cpu/processors.h"

#ifdef __linux__
#include <sched.h>
#endif
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

#include <algorithm>
#include <climits>
#include <fstream>
#include <numeric>
#include <set>
#include <string>
#include <thread>
#include <vector>

namespace vdcores::cpu {
namespace {

namespace fs = std::filesystem;

/// The number at the start of a file, or 0.
int64_t number_in(const fs::path& file) {
  int64_t number = 0;
  std::ifstream(file) >> number;
  return number;
}

/// Whether a file's list, such as "0-3,8", has a processor.
bool lists(const fs::path& file, int processor) {
  std::ifstream list(file);
  for (int first = 0; list >> first; list.ignore()) {
    int last = first;
    if (list.peek() == '-') list.ignore() >> last;
    if (first <= processor && processor <= last) return true;
  }
  return false;
}

std::vector<int> allowed_processors() {
  std::vector<int> processors;
#ifdef __linux__
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    for (int processor = 0; processor < CPU_SETSIZE; ++processor)
      if (CPU_ISSET(processor, &allowed)) processors.push_back(processor);
    return processors;
  }
#endif
  processors.resize(std::max(1U, std::thread::hardware_concurrency()));
  std::iota(processors.begin(), processors.end(), 0);
  return processors;
}

int fast_cores(const fs::path& root, std::span<const int> allowed) {
  const fs::path devices = root / "sys/devices";
  const auto folder = [&](int processor) {
    return devices / "system/cpu" / ("cpu" + std::to_string(processor));
  };
  int64_t best_capacity = 0;
  for (const int processor : allowed)
    best_capacity = std::max(best_capacity, number_in(folder(processor) / "cpu_capacity"));

  std::set<int> fast, slow;  // each core by its first hyperthread
  for (const int processor : allowed) {
    int core = processor;
    std::ifstream(folder(processor) / "topology/thread_siblings_list") >> core;
    // Intel lists its efficiency cores; Arm rates every core.
    const bool is_slow = lists(devices / "cpu_atom/cpus", processor) ||
                         3 * number_in(folder(processor) / "cpu_capacity") < 2 * best_capacity;
    (is_slow ? slow : fast).insert(core);
  }
  // Shares are equal, and a slow core takes about twice as long over one: enough of them still win.
  return static_cast<int>(slow.size() > fast.size() ? fast.size() + slow.size() : fast.size());
}

/// The whole processors that the tightest of the process's control groups allows.
int quota(const fs::path& root) {
  int64_t tightest = INT_MAX;
  const auto limit_to = [&](int64_t time, int64_t period) {
    if (time > 0 && period > 0) tightest = std::clamp<int64_t>(time / period, 1, tightest);
  };
  const auto read_group = [&](const fs::path& group) {
    int64_t time = 0, period = 0;
    std::ifstream(group / "cpu.max") >> time >> period;
    limit_to(time, period);
  };
  fs::path group = root / "sys/fs/cgroup";
  limit_to(number_in(group / "cpu/cpu.cfs_quota_us"), number_in(group / "cpu/cpu.cfs_period_us"));
  read_group(group);
  std::ifstream memberships(root / "proc/self/cgroup");
  constexpr std::string_view kUnified = "0::/";
  for (std::string line; std::getline(memberships, line);)
    if (line.starts_with(kUnified))
      for (const fs::path& child : fs::path(line.substr(kUnified.size()))) read_group(group /= child);
  return static_cast<int>(tightest);
}

}  // namespace

int available_threads() { return std::min(static_cast<int>(allowed_processors().size()), quota("/")); }

int default_threads(const fs::path& root, std::span<const int> allowed) {
  return std::min(fast_cores(root, allowed), quota(root));
}

int default_threads() {
#ifdef __APPLE__
  for (const char* name : {"hw.perflevel0.physicalcpu", "hw.physicalcpu"}) {
    int cores = 0;
    size_t size = sizeof cores;
    if (sysctlbyname(name, &cores, &size, nullptr, 0) == 0 && cores > 0) return cores;
  }
#endif
  return default_threads("/", allowed_processors());
}

int default_threads_for(int64_t layer_bytes) {
  // About 20 microseconds of reading, against the five waits for other threads that a layer has.
  constexpr int64_t kFewestBytes = 384 << 10;
  return static_cast<int>(std::clamp<int64_t>(layer_bytes / kFewestBytes, 1, default_threads()));
}

}  // namespace vdcores::cpu
