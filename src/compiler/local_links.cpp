#include "compiler/local_links.h"

#include <algorithm>

namespace vdcores::compiler {
namespace {

Span joined(Span a, Span b) {
  const int begin = std::min(a.begin, b.begin);
  return {begin, std::max(a.end(), b.end()) - begin};
}

Span begun_at_multiple(Span span, int multiple) {
  return joined(span, {span.begin / multiple * multiple, 0});
}

}  // namespace

LocalLinks::LocalLinks(Plan& plan, SpareStores& spare_stores)
    : plan_(plan),
      spare_stores_(spare_stores),
      bytes_(plan.program.machine.cores, std::vector<int64_t>(plan.program.nodes.size())) {}

std::optional<Route> LocalLinks::route(const PlannedTask& task, const PortInfo& port, const Range& range,
                                       const Sources& sources, Flow flow) {
  const auto is_here = [&](const Source* source) {
    return source->coverage == Coverage::kAll && plan_.tasks[source->task].core == task.core;
  };
  if (!(port.is_local_table || plan_.allows_fusion(task)) || !plan_.can_be_local(range) ||
      !std::ranges::all_of(sources, is_here))
    return {};
  const auto is_in_place = [&](const Region& box) {
    return port.kind == PortKind::kHeld && box == range.region;
  };

  // A task stores all of its range, whatever part is wanted.
  Kept wanted{.box = sources.front()->region, .sources = sources};
  for (const Source* source : sources)
    wanted.box = {joined(wanted.box.rows, source->region.rows), joined(wanted.box.cols, source->region.cols)};
  // A copy takes a warp, which only the small flow has.
  if (!is_in_place(wanted.box) && (!plan_.seeks_fusion(task) || flow != Flow::kSmall)) return {};

  // Copies move whole units and row groups, so these must lie as they do in the value.
  const auto aligned = [&](const Region& box) {
    return Region{begun_at_multiple(box.rows, range.group),
                  begun_at_multiple(box.cols, kUnitBytes / size_of(port.dtype))};
  };
  if (!is_in_place(wanted.box)) wanted.box = aligned(wanted.box);
  wanted.layout = {port.dtype, wanted.box.rows.size, wanted.box.cols.size, range.group};
  wanted.counted_to = plan_.tasks[sources.front()->task].node;

  std::vector<Kept>& siblings = kept_[{range.value, task.core}];
  const auto serves = [&](const Kept& kept) {
    return kept.layout.dtype == port.dtype && kept.layout.group == range.group &&
           (is_in_place(kept.box) || kept.box == aligned(kept.box)) &&
           std::ranges::includes(kept.sources, sources);
  };
  auto kept = std::ranges::find_if(siblings, serves);
  if (!port.is_local_table && !has_room(task, siblings, kept != siblings.end() ? *kept : wanted)) return {};
  if (kept == siblings.end()) {
    if (!spare_stores_.take(sources)) return {};
    add_tensor(range, wanted);
    kept = siblings.insert(kept, std::move(wanted));
  }
  for (; kept->counted_to <= task.node; ++kept->counted_to)
    bytes_[task.core][kept->counted_to] += kept->layout.bytes();

  Route route{kept->tensor, flow, Link::kLocal};
  if (!is_in_place(kept->box)) {
    route.copied = range.region;
    route.copied->rows.begin -= kept->box.rows.begin;
    route.copied->cols.begin -= kept->box.cols.begin;
  }
  return route;
}

// What is kept between tasks is taken from the rings, so it gets a small part of shared memory.
bool LocalLinks::has_room(const PlannedTask& task, const std::vector<Kept>& siblings,
                          const Kept& kept) const {
  constexpr int kFractionForAll = 4, kFractionForOneValue = 16;
  const int shared_bytes = plan_.program.machine.shared_bytes;
  for (int node = kept.counted_to; node <= task.node; ++node)
    if (bytes_[task.core][node] + kept.layout.bytes() > shared_bytes / kFractionForAll) return false;
  if (kept.tensor >= 0 || plan_.schedule_of(task).link == LinkChoice::kLocal) return true;
  int64_t of_value = kept.layout.bytes();
  for (const Kept& sibling : siblings) of_value += sibling.layout.bytes();
  return of_value <= shared_bytes / kFractionForOneValue;
}

void LocalLinks::add_tensor(const Range& range, Kept& kept) {
  kept.tensor = plan_.add_tensor({plan_.graph.values()[range.value].name, kept.layout, Storage::kLocal});
  for (const Source* source : kept.sources)
    plan_.tasks[source->task].outputs[source->port].stores.push_back(
        {kept.tensor, source->region.rows.begin - kept.box.rows.begin,
         source->region.cols.begin - kept.box.cols.begin});
}

}  // namespace vdcores::compiler
