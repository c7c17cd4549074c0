// When each micro-op of some runs waited and ran. See docs/tracing.md.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "isa/program.h"

namespace vdcores {

struct Trace;

/// Times are nanoseconds from the start of the first run, and the runs lie end to end. Names are
/// escaped for a terminal.
class Timeline {
 public:
  /// A task's waits, by the link of the input waited for. `Link::kNone` is a wait for memory alone.
  using Stalls = std::array<int64_t, 4>;

  struct Operator {
    std::string name;
    std::string handler;
    int family = 0;
  };

  struct TaskEvent {
    int core = 0;
    int op = 0;
    int64_t begin = 0, end = 0;
    Stalls stalls{};
    int64_t bytes = 0;  // that its loads read from global memory

    int64_t stall(Link link) const { return stalls[static_cast<int>(link)]; }
    int64_t wait_for_producers() const {
      return stall(Link::kLocal) + stall(Link::kPolled) + stall(Link::kCounter);
    }
  };

  struct LoadEvent {
    int core = 0;
    int op = 0;  // of the first task that takes it
    Flow flow = Flow::kBulk;
    std::string text;  // as in a listing
    int64_t reached = 0, ready = 0, issued = 0;
    int64_t bytes = 0;
  };

  /// Appends a run. `table` is its step table, and `trace` what `Launch::trace` received.
  void add(const Program& program, std::span<const int32_t> table, const Trace& trace);

  int cores() const { return cores_; }
  int64_t duration() const { return duration_; }
  /// In graph order.
  const std::vector<Operator>& operators() const { return operators_; }
  /// Operators' names with `*` for their numbers, each once.
  const std::vector<std::string>& families() const { return families_; }
  const std::vector<TaskEvent>& tasks() const { return tasks_; }
  const std::vector<LoadEvent>& loads() const { return loads_; }

 private:
  void add_operators(const Program& program);

  int cores_ = 0;
  int64_t duration_ = 0;
  std::vector<Operator> operators_;
  std::vector<std::string> families_;
  std::vector<TaskEvent> tasks_;
  std::vector<LoadEvent> loads_;
};

/// A table by operator: time, bytes, and stalls by cause.
std::string summary(const Timeline& timeline);

/// Trace events for ui.perfetto.dev: a process for each core, with a track for each of its streams.
std::string perfetto_json(const Timeline& timeline);

struct PictureOptions {
  std::string title;
  double window_us = 0;  // 0: two rounds of the operators that repeat, or everything if none does
};

/// An SVG of all memory cores above all compute cores.
std::string picture(const Timeline& timeline, const PictureOptions& options = {});

}  // namespace vdcores
