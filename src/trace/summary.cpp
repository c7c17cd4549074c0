#include <fmt/format.h>

#include <algorithm>

#include "trace/timeline.h"
#include "trace/traffic.h"

namespace vdcores {
namespace {

struct Totals {
  int64_t tasks = 0;
  int64_t wall = 0;       // the part of the run that is put down to it
  int64_t core_time = 0;  // from its tasks' beginnings to their ends
  int64_t bytes = 0;
  Timeline::Stalls stalls{};

  void add(const Timeline::TaskEvent& task) {
    ++tasks;
    core_time += task.end - task.begin;
    bytes += task.bytes;
    std::ranges::transform(stalls, task.stalls, stalls.begin(), std::plus{});
  }
};

constexpr auto kRow = "{:>7} {:>10} {:>6} {:>9} {:>6} | {:>7} {:>6} {:>6} {:>7} {:>6} | {}\n";

std::string percent(int64_t part, int64_t whole) {
  return whole > 0 ? fmt::format("{:.1f}%", 100 * static_cast<double>(part) / static_cast<double>(whole))
                   : "-";
}

std::string row(const std::string& name, const Totals& totals, int64_t duration) {
  const auto [memory, local, polled, counter] = totals.stalls;
  const int64_t busy = std::max<int64_t>(0, totals.core_time - memory - local - polled - counter);
  const auto of_core_time = [&](int64_t part) { return percent(part, totals.core_time); };
  return fmt::format(kRow, totals.tasks, fmt::format("{:.1f}", static_cast<double>(totals.wall) / 1e3),
                     percent(totals.wall, duration), trace::in_bytes(static_cast<double>(totals.bytes)),
                     totals.wall > 0 ? std::to_string(totals.bytes / totals.wall) : "-", of_core_time(busy),
                     of_core_time(memory), of_core_time(polled), of_core_time(counter), of_core_time(local),
                     name);
}

}  // namespace

std::string summary(const Timeline& timeline) {
  const std::vector<Timeline::Operator>& operators = timeline.operators();
  std::vector<Totals> families(timeline.families().size());
  Totals all{.wall = timeline.duration()};
  std::vector<int64_t> ends(operators.size());
  for (const Timeline::TaskEvent& task : timeline.tasks()) {
    families[operators[task.op].family].add(task);
    all.add(task);
    ends[task.op] = std::max(ends[task.op], task.end);
  }
  // Operators overlap, so each is charged the time by which it outlasts all before it.
  int64_t reached = 0;
  for (size_t op = 0; op < operators.size(); ++op) {
    families[operators[op].family].wall += std::max<int64_t>(0, ends[op] - reached);
    reached = std::max(reached, ends[op]);
  }

  std::string text = fmt::format(kRow, "tasks", "time (us)", "share", "bytes", "GB/s", "working", "memory",
                                 "polled", "counter", "local", "operator");
  for (size_t family = 0; family < families.size(); ++family)
    text += row(timeline.families()[family], families[family], timeline.duration());
  return text + row("all", all, timeline.duration());
}

}  // namespace vdcores
