#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "compiler/counters.h"
#include "compiler/passes.h"

namespace vdcores::compiler {
namespace {

/// What one task writes of a value.
struct Source {
  int task = 0;
  int port = 0;  // among the outputs
  Region region;
  Coverage coverage = Coverage::kAll;
};

/// The sources that one region of a value needs.
struct Needs {
  std::vector<int> tasks;
  const Source* exact = nullptr;  // if one source writes just this region
  bool has_counter = false;
};

struct ValueState {
  std::vector<Source> sources;
  bool holds_integers = false;
  std::map<Region, Needs> needs;
  std::map<std::tuple<DType, int, Storage>, int> tensors;  // by dtype, row group and storage
  std::map<int, int64_t> local_bytes;                      // by core
};

class Linker {
 public:
  explicit Linker(Plan& plan)
      : plan_(plan), values_(plan.graph.values().size()), groups_(plan.tasks.size()) {}

  void run() {
    for (int task = 0; task < std::ssize(plan_.tasks); ++task) record_outputs(task);
    for (PlannedTask& task : plan_.tasks) route_inputs(task);
    groups_.assign(plan_);
  }

 private:
  const ValueInfo& info(const Range& range) const { return plan_.graph.values()[range.value]; }
  const std::string& name_of(const PlannedTask& task) const { return plan_.program.nodes[task.node].name; }

  void record_outputs(int index) {
    PlannedTask& task = plan_.tasks[index];
    for (size_t port = 0; port < task.spec.ports.size(); ++port) {
      const PortInfo& declared = plan_.ports_of(task)[port];
      if (!declared.is_output) continue;
      const Range& range = task.spec.ports[port];
      const auto [rows, cols] = range.region;
      TaskOutput& output = task.outputs.emplace_back();
      if (range.value < 0) continue;
      output = {rows.size, cols.size, range.coverage != Coverage::kAll};
      ValueState& value = values_[range.value];
      value.holds_integers = declared.dtype == DType::kI32;
      value.sources.push_back(
          {index, static_cast<int>(task.outputs.size()) - 1, range.region, range.coverage});
      std::vector<int> externals = info(range).exports;
      if (info(range).external >= 0) externals.push_back(info(range).external);
      for (const int id : externals) {
        const Tensor& tensor = plan_.program.tensors[id];
        require((tensor.layout.dtype == DType::kI32) == value.holds_integers,
                "{} cannot write '{}', which is {}", name_of(task), tensor.name,
                vdcores::name_of(tensor.layout.dtype));
        output.stores.push_back({id, rows.begin, cols.begin});
      }
    }
  }

  bool picks_rows(const Range& range) const {
    const int external = info(range).external;
    return range.gather && !range.gather->whole_groups && external >= 0 &&
           plan_.program.tensors[external].layout.group > 1;
  }

  // External tensors go on the bulk flow and computed values on the small one, but each of a task's
  // streams needs a flow to itself.
  void route_inputs(PlannedTask& task) {
    const std::vector<PortInfo>& ports = plan_.ports_of(task);
    task.routes.resize(ports.size() - task.outputs.size());
    bool streaming[kFlows] = {};
    for (size_t port = 0; port < task.routes.size(); ++port) {
      const Range& range = task.spec.ports[port];
      if (range.value < 0) continue;
      Flow flow = info(range).external >= 0 && !picks_rows(range) ? Flow::kBulk : Flow::kSmall;
      if (ports[port].kind == PortKind::kStream) {
        if (streaming[static_cast<int>(flow)]) flow = flow == Flow::kBulk ? Flow::kSmall : Flow::kBulk;
        require(!std::exchange(streaming[static_cast<int>(flow)], true), "{} has more than {} streams",
                name_of(task), kFlows);
      }
      task.routes[port] = route(task, ports[port], range, flow);
    }
  }

  Route route(const PlannedTask& task, const PortInfo& port, const Range& range, Flow flow) {
    const ValueInfo& value = info(range);
    const Layout layout{port.dtype, value.rows, value.cols, range.group};
    if (value.external >= 0) {
      const Layout& actual = plan_.program.tensors[value.external].layout;
      require(actual.dtype == layout.dtype && (actual.group == layout.group || picks_rows(range)),
              "{} reads {} in groups of {} rows, but '{}' is {} in groups of {}", name_of(task),
              vdcores::name_of(layout.dtype), layout.group, value.name, vdcores::name_of(actual.dtype),
              actual.group);
      if (values_[range.value].sources.empty()) return {value.external, flow};
    }
    Needs& needs = needs_of(range);
    require(!needs.tasks.empty(), "{} reads a part of '{}' that has no writer", name_of(task), value.name);
    require(plan_.tasks[needs.tasks.back()].node < task.node, "{} reads '{}' before it is written",
            name_of(task), value.name);
    require(values_[range.value].holds_integers == (port.dtype == DType::kI32), "{} cannot read '{}' as {}",
            name_of(task), value.name, vdcores::name_of(port.dtype));

    if (port.kind == PortKind::kHeld && !range.gather && value.external < 0)
      if (const int local = local_tensor(task, range, needs, layout); local >= 0)
        return {local, flow, Link::kLocal};
    int tensor = value.external >= 0 ? value.external : exported_as(value, layout);
    if (tensor < 0 && flow == Flow::kSmall && can_poll(values_[range.value], layout))
      return {global_tensor(range, layout, Storage::kPolled), flow, Link::kPolled};
    if (tensor < 0) tensor = global_tensor(range, layout, Storage::kArena);
    if (!std::exchange(needs.has_counter, true)) groups_.join(needs.tasks);
    return {tensor, flow, Link::kCounter, needs.tasks.front()};
  }

  Needs& needs_of(const Range& range) {
    ValueState& value = values_[range.value];
    const Region region = range.gather ? Region{{0, info(range).rows}, {0, info(range).cols}} : range.region;
    const auto [entry, is_new] = value.needs.try_emplace(region);
    Needs& needs = entry->second;
    if (!is_new) return needs;
    for (const Source& source : value.sources) {
      if (source.region.overlap(region) == 0) continue;
      needs.tasks.push_back(source.task);
      if (source.region == region && source.coverage == Coverage::kAll) needs.exact = &source;
    }
    return needs;
  }

  int exported_as(const ValueInfo& value, const Layout& layout) const {
    const auto match = std::ranges::find_if(value.exports, [&](int id) {
      const Layout& exported = plan_.program.tensors[id].layout;
      return exported.dtype == layout.dtype && exported.group == layout.group;
    });
    return match == value.exports.end() ? -1 : *match;
  }

  // Polls read whole units and stores publish whole words, so every byte must be written, in pairs.
  bool can_poll(const ValueState& value, const Layout& layout) const {
    if (!plan_.program.machine.polling || !plan_.schedule.polled_links || value.holds_integers) return false;
    const int64_t elements = int64_t{layout.rows} * layout.cols;
    if (layout.rows > plan_.schedule.polled_rows || layout.bytes() != elements * size_of(layout.dtype))
      return false;
    int64_t written = 0;
    for (const Source& source : value.sources) {
      if (source.coverage == Coverage::kSparse || source.region.cols.size % 2 != 0) return false;
      written += source.region.area();
    }
    return written >= elements;
  }

  int add_tensor(Tensor tensor) {
    plan_.program.tensors.push_back(std::move(tensor));
    return static_cast<int>(plan_.program.tensors.size()) - 1;
  }

  std::vector<Store>& stores_of(const Source& source) {
    return plan_.tasks[source.task].outputs[source.port].stores;
  }

  int global_tensor(const Range& range, const Layout& layout, Storage storage) {
    ValueState& value = values_[range.value];
    const auto [entry, is_new] = value.tensors.try_emplace({layout.dtype, layout.group, storage});
    if (!is_new) return entry->second;
    entry->second = add_tensor({info(range).name, layout, storage});
    for (const Source& source : value.sources) {
      // Other cores may be polling for it, so it goes before local stores.
      std::vector<Store>& stores = stores_of(source);
      stores.insert(stores.begin(), {entry->second, source.region.rows.begin, source.region.cols.begin});
    }
    return entry->second;
  }

  int local_tensor(const PlannedTask& task, const Range& range, const Needs& needs, Layout layout) {
    if (!plan_.schedule.local_links || needs.exact == nullptr ||
        plan_.tasks[needs.exact->task].core != task.core)
      return -1;
    layout.rows = range.region.rows.size;
    layout.cols = range.region.cols.size;
    std::vector<Store>& stores = stores_of(*needs.exact);
    for (const Store& store : stores) {
      const Tensor& tensor = plan_.program.tensors[store.tensor];
      if (tensor.storage == Storage::kLocal && tensor.layout == layout) return store.tensor;
    }
    // What is kept between tasks is taken from the rings, so one value may have only a small part.
    constexpr int kLargestFraction = 16;
    int64_t& kept = values_[range.value].local_bytes[task.core];
    if (kept + layout.bytes() > plan_.program.machine.shared_bytes / kLargestFraction) return -1;
    kept += layout.bytes();
    stores.push_back({add_tensor({info(range).name, layout, Storage::kLocal})});
    return stores.back().tensor;
  }

  Plan& plan_;
  std::vector<ValueState> values_;
  CounterGroups groups_;
};

}  // namespace

void link(Plan& plan) { Linker(plan).run(); }

}  // namespace vdcores::compiler
