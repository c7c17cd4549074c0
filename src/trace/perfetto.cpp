#include <fmt/format.h>

#include <algorithm>
#include <iterator>

#include "trace/timeline.h"

namespace vdcores {
namespace {

constexpr std::array kTracks = {"bulk flow", "small flow", "compute"};
constexpr int kComputeTrack = kFlows;

double in_us(int64_t ns) { return static_cast<double>(ns) / 1e3; }

// A timeline's names are printable, so quoting them as C++ does is quoting them as JSON does.
class EventList {
 public:
  void name(const char* what, int core, int track, const std::string& name) {
    fmt::format_to(next(), R"({{"ph":"M","name":"{}","pid":{},"tid":{},"args":{{"name":{:?}}}}})", what,
                   process_of(core), thread_of(core, track), name);
  }

  void slice(int core, int track, const std::string& name, int64_t begin, int64_t end,
             const std::string& args) {
    fmt::format_to(next(),
                   R"({{"ph":"X","name":{:?},"pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f},"args":{{{}}}}})",
                   name, process_of(core), thread_of(core, track), in_us(begin), in_us(end - begin), args);
  }

  std::string finish() const {
    return R"({"otherData":{"format":"vdcores-trace","version":1},"displayTimeUnit":"ns","traceEvents":[)" +
           events_ + "\n]}\n";
  }

 private:
  // Perfetto reserves 0, and takes a thread id as the same thread in every process.
  static int process_of(int core) { return thread_of(core, -1); }
  static int thread_of(int core, int track) { return (core + 1) * 10 + track + 1; }

  std::back_insert_iterator<std::string> next() {
    return std::back_inserter(events_ += events_.empty() ? "\n" : ",\n");
  }

  std::string events_;
};

// A track's slices may not overlap, but the warps of the small flow serve several loads at once.
void add_loads(const Timeline& timeline, EventList& events) {
  std::vector<const Timeline::LoadEvent*> loads;
  loads.reserve(timeline.loads().size());
  for (const Timeline::LoadEvent& load : timeline.loads()) loads.push_back(&load);
  std::ranges::sort(loads, {}, [](const Timeline::LoadEvent* load) { return std::pair{load->issued, load}; });
  std::vector<std::array<int64_t, kFlows>> free_from(timeline.cores());
  for (const Timeline::LoadEvent* load : loads) {
    const int track = static_cast<int>(load->flow);
    int64_t& free = free_from[load->core][track];
    const int64_t reached = std::max(load->reached, free), ready = std::max(load->ready, free);
    if (ready > reached) events.slice(load->core, track, "blocked", reached, ready, "");
    events.slice(load->core, track, timeline.operators()[load->op].name, ready, load->issued,
                 fmt::format(R"("load":{:?},"bytes":{})", load->text, load->bytes));
    free = load->issued;
  }
}

}  // namespace

std::string perfetto_json(const Timeline& timeline) {
  EventList events;
  for (int core = 0; core < timeline.cores(); ++core) {
    events.name("process_name", core, -1, fmt::format("core {:03}", core));
    for (int track = 0; track < std::ssize(kTracks); ++track)
      events.name("thread_name", core, track, kTracks[track]);
  }
  for (const Timeline::TaskEvent& task : timeline.tasks()) {
    const Timeline::Operator& op = timeline.operators()[task.op];
    const auto [memory, local, polled, counter] = task.stalls;
    events.slice(
        task.core, kComputeTrack, op.name, task.begin, task.end,
        fmt::format(
            R"("handler":{:?},"bytes":{},"stall_ns":{{"memory":{},"local":{},"polled":{},"counter":{}}})",
            op.handler, task.bytes, memory, local, polled, counter));
  }
  add_loads(timeline, events);
  return events.finish();
}

}  // namespace vdcores
