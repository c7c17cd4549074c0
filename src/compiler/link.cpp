#include <algorithm>
#include <map>
#include <utility>

#include "compiler/counters.h"
#include "compiler/local_links.h"

namespace vdcores::compiler {
namespace {

/// The sources that one region of a value needs.
struct Needs {
  Sources sources;
  bool has_counter = false;
};

/// A type and row group in which a value is read, and the tensors that carry it so.
struct Form {
  bool is_read_in_bulk = false;  // where it cannot be polled
  int polled = -1;
  int counted = -1;
};

struct ValueState {
  std::vector<Source> sources;
  bool holds_integers = false;
  std::map<Region, Needs> needs;
  std::map<std::pair<DType, int>, Form> forms;
};

/// The most that `link=auto` polls. A large range takes many rounds, and one wait for a counter is then
/// quicker.
struct PollLimits {
  int rows, kib;

  static PollLimits of(const Plan& plan) {
    const bool is_deep = plan.graph.is_tuned() && std::ranges::none_of(plan.graph.nodes(), &Node::is_large);
    const PollLimits usual = is_deep ? PollLimits{16, 256} : PollLimits{8, 64};
    const int rows = plan.schedule.polled_rows, kib = plan.schedule.polled_kib;
    return {rows >= 0 ? rows : usual.rows, kib >= 0 ? kib : usual.kib};
  }
};

class Linker {
 public:
  explicit Linker(Plan& plan)
      : plan_(plan),
        limits_(PollLimits::of(plan)),
        values_(plan.graph.values().size()),
        groups_(plan.tasks.size()),
        spare_stores_(plan.tasks.size()),
        local_links_(plan, spare_stores_) {}

  void run() {
    for (int task = 0; task < std::ssize(plan_.tasks); ++task) record_outputs(task);
    for (PlannedTask& task : plan_.tasks) choose_flows(task);
    reserve_stores();
    for (PlannedTask& task : plan_.tasks) route_inputs(task);
    for (const PlannedTask& task : plan_.tasks) check_local_tables(task);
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

  void reserve_stores() {
    for (const PlannedTask& task : plan_.tasks)
      for (size_t port = 0; port < task.routes.size(); ++port) {
        const Range& range = task.spec.ports[port];
        const Layout layout{.dtype = plan_.ports_of(task)[port].dtype, .group = range.group};
        if (range.value < 0 || info(range).external >= 0 || exported_as(info(range), layout) >= 0) continue;
        form_of(range, layout).is_read_in_bulk |= task.routes[port].flow == Flow::kBulk;
      }
    for (const ValueState& value : values_)
      for (const Source& source : value.sources)
        spare_stores_.reserve(source, static_cast<int>(stores_of(source).size() + value.forms.size()));
  }

  Form& form_of(const Range& range, const Layout& layout) {
    return values_[range.value].forms[{layout.dtype, layout.group}];
  }

  bool picks_rows(const Range& range) const {
    const int external = info(range).external;
    return range.gather && !range.gather->whole_groups && external >= 0 &&
           plan_.program.tensors[external].layout.group > 1;
  }

  // External tensors go on the bulk flow and computed values on the small one, but each of a task's
  // streams needs a flow to itself. Many small copies that cannot run ahead would only hold up the weights.
  void choose_flows(PlannedTask& task) const {
    const std::vector<PortInfo>& ports = plan_.ports_of(task);
    task.routes.resize(ports.size() - task.outputs.size());
    bool streaming[kFlows] = {};
    for (size_t port = 0; port < task.routes.size(); ++port) {
      const Range& range = task.spec.ports[port];
      if (range.value < 0) continue;
      const bool is_late =
          ports[port].kind == PortKind::kHeld && range.gather && range.gather->in_local_table;
      Flow flow = info(range).external >= 0 && !picks_rows(range) && !is_late ? Flow::kBulk : Flow::kSmall;
      flow = range.flow.value_or(flow);
      if (ports[port].comes_later) {
        flow = Flow::kSmall;
      } else if (ports[port].kind == PortKind::kStream) {
        if (streaming[static_cast<int>(flow)]) flow = flow == Flow::kBulk ? Flow::kSmall : Flow::kBulk;
        require(!std::exchange(streaming[static_cast<int>(flow)], true), "{} has more than {} streams",
                name_of(task), kFlows);
      }
      task.routes[port].flow = flow;
    }
  }

  void route_inputs(PlannedTask& task) {
    for (size_t port = 0; port < task.routes.size(); ++port)
      if (const Range& range = task.spec.ports[port]; range.value >= 0)
        task.routes[port] = route(task, plan_.ports_of(task)[port], range, task.routes[port].flow);
  }

  void check_local_tables(const PlannedTask& task) const {
    const std::vector<PortInfo>& ports = plan_.ports_of(task);
    for (size_t port = 0; port < task.routes.size(); ++port) {
      const Gather gather = task.spec.ports[port].gather.value_or(Gather{});
      require(!gather.in_local_table || plan_.local_table_of(task) >= 0,
              "{} gathers by a local table, and has none", name_of(task));
      require(ports[port].follows_local_list == (gather.in_local_table && gather.list >= 0),
              "{} must read by `Streams` just the ranges that a local table lists", name_of(task));
      require(!ports[port].is_local_table ||
                  (task.routes[port].link == Link::kLocal && !task.routes[port].copied),
              "{} needs a local table that one earlier task of its core has written", name_of(task));
    }
    for (size_t output = 0; output < task.outputs.size(); ++output) {
      const std::vector<Store>& stores = task.outputs[output].stores;
      require(!ports[task.routes.size() + output].is_local_table ||
                  (stores.size() == 1 && plan_.program.tensors[stores[0].tensor].storage == Storage::kLocal),
              "{} writes a local table, which tasks of its core must read, and no others", name_of(task));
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
      if (values_[range.value].sources.empty() && range.indices < 0) return {value.external, flow};
    }
    if (range.indices >= 0) return behind_indices(range, layout, flow);
    Needs& needs = needs_of(range);
    require(!needs.sources.empty(), "{} reads a part of '{}' that has no writer", name_of(task), value.name);
    require(plan_.tasks[needs.sources.back()->task].node < task.node,
            "{} reads '{}' before {} writes it: they are in a cycle, or out of order", name_of(task),
            value.name, name_of(plan_.tasks[needs.sources.back()->task]));
    require(values_[range.value].holds_integers == (port.dtype == DType::kI32), "{} cannot read '{}' as {}",
            name_of(task), value.name, vdcores::name_of(port.dtype));

    if (const std::optional<Route> local = local_links_.route(task, port, range, needs.sources, flow))
      return *local;
    int tensor = value.external >= 0 ? value.external : exported_as(value, layout);
    if (tensor < 0) {
      const bool polls = flow == Flow::kSmall && can_poll(plan_.schedule_of(task), range, layout);
      tensor = global_tensor(range, layout, polls);
    }
    if (plan_.program.tensors[tensor].storage == Storage::kPolled) return {tensor, flow, Link::kPolled};
    if (!std::exchange(needs.has_counter, true)) groups_.join(without_superseded(needs.sources));
    return {tensor, flow, Link::kCounter, needs.sources.back()->task};
  }

  // A signal stands for its core's earlier tasks too. So of two operators that write one value, the first can
  // keep its counter for the second to wait on.
  Sources without_superseded(Sources sources) const {
    const int last = plan_.tasks[sources.back()->task].node;
    std::vector<bool> runs_last(plan_.program.machine.cores);
    for (const Source* source : sources)
      if (const PlannedTask& task = plan_.tasks[source->task]; task.node == last) runs_last[task.core] = true;
    std::erase_if(sources, [&](const Source* source) {
      return plan_.tasks[source->task].node != last && runs_last[plan_.tasks[source->task].core];
    });
    return sources;
  }

  // A load looks its indices up once its counter is complete, so their writers signal that counter too.
  Route behind_indices(const Range& range, const Layout& layout, Flow flow) {
    Sources writers = needs_of(range).sources;
    for (const Source& source : values_[range.indices].sources) writers.push_back(&source);
    groups_.join(writers);
    const int external = info(range).external;
    return {external >= 0 ? external : global_tensor(range, layout, false), flow, Link::kCounter,
            writers.front()->task};
  }

  Needs& needs_of(const Range& range) {
    ValueState& value = values_[range.value];
    const Region region = range.gather ? Region{{0, info(range).rows}, {0, info(range).cols}} : range.region;
    const auto [entry, is_new] = value.needs.try_emplace(region);
    Needs& needs = entry->second;
    if (!is_new) return needs;
    for (const Source& source : value.sources)
      if (source.region.overlap(region) > 0) needs.sources.push_back(&source);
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
  bool can_poll(const Schedule& schedule, const Range& range, const Layout& layout) const {
    const ValueState& value = values_[range.value];
    const bool is_small = (range.gather && !range.gather->in_local_table) ||
                          range.region.area() * size_of(layout.dtype) <= limits_.kib * int64_t{1024};
    const bool suits = plan_.program.machine.polling &&
                       (layout.rows <= limits_.rows || range.has_few_tokens) && is_small && !range.is_reread;
    const bool wanted =
        schedule.link == LinkChoice::kPolled || (schedule.link != LinkChoice::kCounter && suits);
    const int64_t elements = int64_t{layout.rows} * layout.cols;
    if (!wanted || !schedule.polled_links || value.holds_integers ||
        layout.bytes() != elements * size_of(layout.dtype))
      return false;
    int64_t written = 0;
    for (const Source& source : value.sources) {
      if (source.coverage == Coverage::kSparse || source.region.cols.size % 2 != 0) return false;
      written += source.region.area();
    }
    return written >= elements;
  }

  std::vector<Store>& stores_of(const Source& source) {
    return plan_.tasks[source.task].outputs[source.port].stores;
  }

  // One link of each form has a store reserved. The other needs a spare one, or else the first must do.
  int global_tensor(const Range& range, const Layout& layout, bool polls) {
    Form& form = form_of(range, layout);
    const auto tensor = [&](bool polled) -> int& { return polled ? form.polled : form.counted; };
    const bool is_reserved = form.is_read_in_bulk ? !polls : tensor(!polls) < 0;
    if (tensor(polls) < 0 && !is_reserved &&
        !spare_stores_.take(needs_of({range.value, {{0, layout.rows}, {0, layout.cols}}}).sources))
      polls = !polls;
    if (tensor(polls) >= 0) return tensor(polls);

    tensor(polls) = plan_.add_tensor({info(range).name, layout, polls ? Storage::kPolled : Storage::kArena});
    for (const Source& source : values_[range.value].sources) {
      // Other cores may be polling for it, so it goes before local stores.
      std::vector<Store>& stores = stores_of(source);
      stores.insert(stores.begin(), {tensor(polls), source.region.rows.begin, source.region.cols.begin});
    }
    return tensor(polls);
  }

  Plan& plan_;
  PollLimits limits_;
  std::vector<ValueState> values_;
  CounterGroups groups_;
  SpareStores spare_stores_;
  LocalLinks local_links_;
};

}  // namespace

void link(Plan& plan) { Linker(plan).run(); }

}  // namespace vdcores::compiler
