#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "base/require.h"
#include "trace/timeline.h"
#include "trace/traffic.h"

namespace vdcores {
namespace {

constexpr int kWidth = 900, kLeft = 48, kRight = 16, kPlotWidth = kWidth - kLeft - kRight;
constexpr int kStepsPerPixel = 4;  // bars have whole coordinates, which keeps the file small
constexpr int kLineHeight = 18;
constexpr std::array kColours = {"#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9",
                                 "#d55e00", "#6a51a3", "#b5a800", "#8c564b", "#444444"};
constexpr auto kWaitColour = "#dddddd";
constexpr int kWaiting = -1;  // in place of a family

struct Window {
  int64_t begin = 0, end = 0;
};

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char letter : text)
    safe += letter == '&'   ? "&amp;"
            : letter == '<' ? "&lt;"
            : letter == '>' ? "&gt;"
                            : std::string(1, letter);
  return safe;
}

/// When each operator of the family that has the most, such as every layer's first, gets its input.
std::vector<int64_t> round_starts(const Timeline& timeline) {
  std::vector<std::map<std::string, int64_t>> starts(timeline.families().size());
  for (const Timeline::TaskEvent& task : timeline.tasks()) {
    const Timeline::Operator& op = timeline.operators()[task.op];
    if (task.wait_for_producers() > task.end - task.begin) continue;
    const int64_t start = task.begin + task.wait_for_producers();
    int64_t& earliest = starts[op.family].try_emplace(op.name, start).first->second;
    earliest = std::min(earliest, start);
  }
  std::vector<int64_t> times;
  if (starts.empty()) return times;
  for (const auto& [name, time] :
       *std::ranges::max_element(starts, {}, [](const auto& ops) { return ops.size(); }))
    times.push_back(time);
  std::ranges::sort(times);
  return times;
}

Window choose_window(const Timeline& timeline, double window_us) {
  constexpr size_t kRounds = 2;
  Window window{0, timeline.duration()};
  if (const std::vector<int64_t> starts = round_starts(timeline); starts.size() > kRounds) {
    const size_t first = (starts.size() - kRounds) / 2;
    window = {starts[first], starts[first + kRounds]};
  }
  if (window_us > 0) window.end = window.begin + std::llround(window_us * 1e3);
  window.end = std::max(window.end, window.begin + 1);
  return window;
}

/// A row for each core, with one path for each colour.
class Panel {
 public:
  explicit Panel(Window window) : window_(window) {}

  void add_bar(int core, int family, int64_t begin, int64_t end) {
    if (end <= window_.begin || begin >= window_.end || end <= begin) return;
    const int left = x_of(begin);
    paths_[family] += fmt::format("M{} {}h{}", left, core, std::max(1, x_of(end) - left));
  }

  const std::map<int, std::string>& paths() const { return paths_; }

 private:
  int x_of(int64_t time) const {
    return static_cast<int>((std::clamp(time, window_.begin, window_.end) - window_.begin) * kPlotWidth *
                            kStepsPerPixel / (window_.end - window_.begin));
  }

  Window window_;
  std::map<int, std::string> paths_;  // by family
};

/// Grows downwards.
class Page {
 public:
  explicit Page(const Timeline& timeline) : timeline_(timeline) {}

  void add_heading(std::string_view text, int size) {
    y_ += size + 8;
    body_ += fmt::format("<text x='{}' y='{}' font-size='{}' font-weight='bold'>{}</text>\n", kLeft, y_, size,
                         escaped(text));
    y_ += 6;
  }

  void add_panel(std::string_view heading, const Panel& panel, int most_height) {
    constexpr int kTallestRow = 16;
    const int cores = std::max(1, timeline_.cores()), row = std::clamp(most_height / cores, 1, kTallestRow);
    add_heading(heading, 12);
    body_ += fmt::format("<g transform='matrix({} 0 0 {} {} {})' fill='none'>\n", 1.0 / kStepsPerPixel, row,
                         kLeft, y_ + row / 2.0);
    for (const auto& [family, path] : panel.paths())
      body_ += fmt::format("<path stroke='{}' d='{}'/>\n", colour_of(family), path);
    body_ += fmt::format("</g>\n<rect x='{}' y='{}' width='{}' height='{}' fill='none' stroke='#999'/>\n",
                         kLeft, y_, kPlotWidth, cores * row);
    add_label(kLeft - 5, y_ + 10, "end", "0");
    y_ += cores * row;
    if (cores * row > 24) add_label(kLeft - 5, y_, "end", std::to_string(cores - 1));
  }

  void add_axis(Window window) {
    const double length_us = static_cast<double>(window.end - window.begin) / 1e3;
    double step = std::pow(10, std::floor(std::log10(length_us / 10)));
    for (const double factor : {2.0, 2.5, 2.0})
      if (length_us / step > 10) step *= factor;
    for (int tick = 0; tick * step <= length_us; ++tick) {
      const int x = kLeft + static_cast<int>(tick * step / length_us * kPlotWidth);
      body_ += fmt::format("<path stroke='#999' d='M{} {}v4'/>", x, y_);
      add_label(x, y_ + 16, "middle", fmt::format("{:g}{}", tick * step, tick == 0 ? " &#181;s" : ""));
    }
    y_ += kLineHeight + 6;
  }

  void add_legend() {
    constexpr int kColumns = 2;
    constexpr size_t kLongestName = 60;
    int entry = 0;
    for (const auto& [family, colour] : colours_) {
      if (entry % kColumns == 0) y_ += kLineHeight;
      const int x = kLeft + entry++ % kColumns * (kPlotWidth / kColumns);
      const std::string name = family == kWaiting ? "waiting for producers" : timeline_.families()[family];
      body_ += fmt::format("<rect x='{}' y='{}' width='11' height='11' fill='{}'/>", x, y_ - 10, colour);
      add_label(x + 16, y_, "start", escaped(fmt::format("{:.{}}", name, kLongestName)));
    }
  }

  /// Only the families in view take colours, in graph order.
  void choose_colours(std::initializer_list<const Panel*> panels) {
    for (const Panel* panel : panels)
      for (const auto& [family, path] : panel->paths()) colours_[family] = kWaitColour;
    for (size_t used = 0; auto& [family, colour] : colours_)
      if (family != kWaiting) colour = kColours[used++ % kColours.size()];
  }

  std::string finish() const {
    return fmt::format(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{0}' height='{1}' viewBox='0 0 {0} {1}' "
        "font-family='sans-serif' font-size='12'>\n<rect width='{0}' height='{1}' fill='#fff'/>\n{2}</svg>\n",
        kWidth, y_ + 12, body_);
  }

 private:
  const char* colour_of(int family) const { return colours_.at(family); }

  void add_label(int x, int y, std::string_view anchor, std::string_view markup) {
    body_ += fmt::format("<text x='{}' y='{}' text-anchor='{}'>{}</text>\n", x, y, anchor, markup);
  }

  const Timeline& timeline_;
  std::map<int, const char*> colours_;  // by family
  std::string body_;
  int y_ = 2;
};

}  // namespace

std::string picture(const Timeline& timeline, const PictureOptions& options) {
  constexpr int kPanelHeight = 270;
  require(options.window_us >= 0 && options.window_us <= 1e9, "a picture cannot show {} microseconds",
          options.window_us);
  const Window window = choose_window(timeline, options.window_us);
  Panel bulk(window), small(window), compute(window);
  const auto family_of = [&](int op) { return timeline.operators()[op].family; };
  for (const Timeline::LoadEvent& load : timeline.loads())
    (load.flow == Flow::kBulk ? bulk : small).add_bar(load.core, family_of(load.op), load.ready, load.issued);
  // Stamps give the length of a task's waits and not their place. Those for producers mostly come first.
  for (const Timeline::TaskEvent& task : timeline.tasks()) {
    const int64_t start = std::min(task.begin + task.wait_for_producers(), task.end);
    compute.add_bar(task.core, kWaiting, task.begin, start);
    compute.add_bar(task.core, family_of(task.op), start, task.end);
  }

  Page page(timeline);
  page.choose_colours({&bulk, &small, &compute});
  if (!options.title.empty()) page.add_heading(trace::shown(options.title), 14);
  page.add_panel("Memory cores: bulk flow (weights and state)", bulk, kPanelHeight);
  page.add_panel("Memory cores: small flow (activations)", small, kPanelHeight / 2);
  page.add_panel("Compute cores", compute, kPanelHeight);
  page.add_axis(window);
  page.add_legend();
  return page.finish();
}

}  // namespace vdcores
