#include "trace/inspect.h"

#include <algorithm>
#include <sstream>

#include "base/require.h"
#include "isa/listing.h"
#include "trace/traffic.h"

namespace vdcores {
namespace {

using trace::in_bytes;

struct Tally {
  int64_t tasks = 0;
  std::array<double, kFlows> bytes{};
  std::array<int64_t, 4> inputs{};  // by link

  double all_bytes() const { return bytes[0] + bytes[1]; }
  void add(const Tally& other) {
    tasks += other.tasks;
    std::ranges::transform(bytes, other.bytes, bytes.begin(), std::plus{});
    std::ranges::transform(inputs, other.inputs, inputs.begin(), std::plus{});
  }
};

/// By core, then by node.
using Tallies = std::vector<std::vector<Tally>>;

Tallies tally(const Program& program, std::span<const int32_t> table) {
  Tallies tallies;
  for (const CoreStreams& streams : program.cores) {
    std::vector<Tally>& nodes = tallies.emplace_back(program.nodes.size());
    for (std::array<int, kFlows> taken{}; const Task& task : streams.tasks) {
      Tally& node = nodes[task.node];
      ++node.tasks;
      trace::each_new_load(streams, task, taken, [&](const TaskInput& input, const Load& load) {
        node.bytes[static_cast<int>(input.flow)] +=
            static_cast<double>(trace::bytes_read(program, load, table));
      });
      for (const TaskInput& input : task.inputs) {
        const Load* load = streams.load_of(input);
        if (load != nullptr || input.local >= 0)
          ++node.inputs[static_cast<int>(load != nullptr ? load->link : Link::kLocal)];
      }
    }
  }
  return tallies;
}

std::string balance(double all_bytes, double busiest_bytes, size_t cores) {
  if (busiest_bytes == 0) return "-";
  return fmt::format("{:.0f}%", 100 * all_bytes / static_cast<double>(cores) / busiest_bytes);
}

std::string by_operator(const Program& program, const Tallies& tallies) {
  struct Family {
    std::string name;
    Tally total;
    double busiest_bytes = 0;  // summed over its operators, which follow one another
    std::vector<bool> has_core;
  };
  std::vector<Family> families;
  for (size_t node = 0; node < program.nodes.size(); ++node) {
    const std::string name =
        trace::family_of(program.nodes[node].name) + " " + trace::shown(program.nodes[node].handler);
    auto family = std::ranges::find(families, name, &Family::name);
    if (family == families.end())
      family = families.insert(family, {name, {}, 0, std::vector<bool>(tallies.size())});
    double busiest = 0;
    for (size_t core = 0; core < tallies.size(); ++core) {
      const Tally& mine = tallies[core][node];
      family->total.add(mine);
      busiest = std::max(busiest, mine.all_bytes());
      if (mine.tasks > 0) family->has_core[core] = true;
    }
    family->busiest_bytes += busiest;
  }

  constexpr auto kRow = "{:>7} {:>5} {:>9} {:>9} {:>7} {:>6} {:>6} {:>7}  {}\n";
  std::string text = fmt::format(kRow, "tasks", "cores", "bulk", "small", "balance", "local", "polled",
                                 "counter", "operator");
  for (const auto& [name, total, busiest_bytes, has_core] : families) {
    const auto& [unlinked, local, polled, counter] = total.inputs;
    text +=
        fmt::format(kRow, total.tasks, std::count(has_core.begin(), has_core.end(), true),
                    in_bytes(total.bytes[0]), in_bytes(total.bytes[1]),
                    balance(total.all_bytes(), busiest_bytes, tallies.size()), local, polled, counter, name);
  }
  return text;
}

// Neighbours that do the same share a row.
std::string by_core(const Tallies& tallies) {
  std::vector<Tally> cores(tallies.size());
  Tally all;
  for (size_t core = 0; core < cores.size(); ++core) {
    for (const Tally& node : tallies[core]) cores[core].add(node);
    all.add(cores[core]);
  }
  const double busiest = std::ranges::max(cores, {}, &Tally::all_bytes).all_bytes();

  constexpr auto kRow = "{:>7} {:>5} {:>9} {:>9} {:>10}\n";
  std::string text = fmt::format(kRow, "core", "tasks", "bulk", "small", "of busiest");
  for (size_t first = 0, last = 0; first < cores.size(); first = ++last) {
    const Tally& core = cores[first];
    while (last + 1 < cores.size() && cores[last + 1].tasks == core.tasks &&
           cores[last + 1].bytes == core.bytes)
      ++last;
    text += fmt::format(kRow, last > first ? fmt::format("{}-{}", first, last) : std::to_string(first),
                        core.tasks, in_bytes(core.bytes[0]), in_bytes(core.bytes[1]),
                        balance(core.all_bytes(), busiest, 1));
  }
  return text + fmt::format("\n{} tasks read {} on the bulk flow and {} on the small flow; balance {}\n",
                            all.tasks, in_bytes(all.bytes[0]), in_bytes(all.bytes[1]),
                            balance(all.all_bytes(), busiest, cores.size()));
}

}  // namespace

std::string inspect(const Program& program, std::span<const int32_t> table, const std::vector<int>& cores) {
  std::string text;
  for (const int core : cores) {
    require(core >= 0 && core < std::ssize(program.cores), "there is no core {} to list: {} has {}", core,
            program.machine.name, program.cores.size());
    std::istringstream lines(listing(program, core) + "\n");
    for (std::string line; std::getline(lines, line);) text += trace::shown(line) + "\n";
  }
  const Tallies tallies = tally(program, table);
  return text + memory_plan(program) + "\n" + by_operator(program, tallies) + "\n" + by_core(tallies);
}

}  // namespace vdcores
