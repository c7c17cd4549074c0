// linear(x, w)  ->  linear(x, w) on a few cores of its own
//
// A router, or the gates of a delta rule, is a product of a few tiles that every core then waits for. Spread
// among the large products around it, it would wait for those, and make its cores the last to finish them.

#include <algorithm>
#include <array>
#include <ranges>
#include <vector>

#include "compiler/graph/passes.h"
#include "graph/side_cores.h"
#include "ops/experts/experts.h"

namespace vdcores::passes {
namespace {

using ir::Experts;
using ir::Id;
using ir::Linear;

class Separator {
 public:
  Separator(ir::Graph& graph, int cores) : graph_(graph), cores_(cores) {}

  // The gates get the cores that the product after them can best spare. Their tiles count twice, since they
  // stay in bf16.
  void set_gates_apart(Id rule) {
    const Id large = graph_[rule].inputs[ir::DeltaRule::kInputs],
             gates = graph_[rule].inputs[ir::DeltaRule::kGates];
    if (!has_cores_to_spare() || !is_product_before(large, rule) || !is_product_before(gates, large)) return;
    // On cores of their own, the heads of a lone row have their matrices in registers before its inputs come.
    const int heads = graph_[rule].as<ir::DeltaRule>()->shape.value_heads,
              own = graph_[rule].layout.rows == 1 && heads <= cores_ / 4 ? heads : 0;
    const int apart = side_cores(tiles_of(gates), 2, tiles_of(large), cores_ - own);
    graph_[gates].placement.cores = {cores_ - apart, apart};
    graph_[large].placement.cores = {0, cores_ - own - apart};
    graph_[rule].placement.cores = {cores_ - own - apart, own};
    // A task of the rule starts only with its gates, so they are polled for while the large product runs.
    graph_[rule].placement.joins_phase = true;
  }

  // If the product of x can do without the first few cores, they have the router ready before x comes. A
  // small step's attention runs there too, which would make them the last to finish that product.
  void set_router_apart(Id experts, bool has_few_rows) {
    constexpr int kMostTiles = 2;  // of the router on one core, beyond which it would lose what it gains
    const Id router = graph_[experts].inputs[Experts::kLogits], x = graph_[experts].inputs[Experts::kX];
    if (!has_cores_to_spare() || !is_product_before(router, experts) || !is_product_before(x, router)) return;
    // With a few rows, attention has more cores, and reading all of its result takes longer than a second
    // tile.
    const int each = greater(ceil_div(tiles_of(x), cores_), has_few_rows ? 2 : 1),
              spare = cores_ - ceil_div(tiles_of(x), each), own = lesser(spare, tiles_of(router));
    if (tiles_of(router) > kMostTiles * spare) return;
    graph_[x].placement.cores = {spare, cores_ - spare};
    graph_[router].placement.cores = {has_few_rows ? spare - own : 0, own};
  }

  // For a router that other operators follow, such as a shared expert. Their last product and what follows it
  // fill the wait between the experts' two, and the others keep out of the router's way.
  void arrange_side_work(Id experts) {
    const Id router = graph_[experts].inputs[Experts::kLogits];
    Id last = experts - 1;
    while (last > router && !is_narrow_product(last)) --last;
    if (last == router || !is_operator(router) || !needs_nothing_after(experts, router) ||
        std::ranges::any_of(std::views::iota(router, experts), [&](Id id) { return has_adapters(id); }))
      return;
    for (Id id = last; id < experts; ++id) graph_[id].placement.fills_wait = true;
    if (!has_cores_to_spare()) return;

    // The last core has the fewest of the experts' units, so it takes all that is small.
    const int own = is_narrow_product(router) ? lesser(tiles_of(router), cores_ / 4) : 1,
              free = cores_ - 1 - own;
    graph_[router].placement.cores = {free, own};
    // With several rows it would have a full share of them, and the others would wait for it.
    if (graph_[experts].layout.rows > 1) graph_[experts].placement.cores = {0, cores_ - 1};
    for (Id id = router + 1; id < last; ++id)
      graph_[id].placement.cores = is_narrow_product(id) && tiles_of(id) > 1
                                       ? Span{0, lesser(free, tiles_of(id))}
                                       : Span{cores_ - 1, 1};
  }

  // A few rows are normed while the router runs. The last cores have the fewest of the experts' units. But
  // with side work, the router has those and the work the first.
  void set_norm_apart(Id experts) {
    const bool has_side_work = graph_[experts - 1].placement.fills_wait;
    const int rows = graph_[experts].layout.rows, end = has_side_work ? cores_ * 3 / 4 : cores_;
    if (end >= rows) graph_[experts].placement.norm_cores = {end - rows, rows};
  }

  void find_idle_cores(Id experts) {
    std::vector<Span> busy = {graph_[experts].placement.norm_cores};
    for (Id id = graph_[experts].inputs[Experts::kLogits]; id < experts; ++id)
      if (const ir::Placement& placement = graph_[id].placement; is_operator(id) && !placement.fills_wait)
        busy.push_back(placement.cores.size > 0 ? placement.cores : Span{0, cores_});
    for (int core = 0; core < cores_; ++core)
      if (std::ranges::none_of(busy, [&](Span span) { return span.overlap({core, 1}) > 0; }))
        graph_[experts].placement.idle_cores.push_back(core);
  }

 private:
  bool has_cores_to_spare() const { return cores_ >= kFewestDividedCores; }
  bool is_operator(Id id) const { return !graph_[id].inputs.empty(); }
  /// Such a product divides the cores itself.
  bool has_adapters(Id id) const {
    return graph_[id].is<Linear>() && graph_[id].inputs[Linear::kDownPool] != ir::kAbsent;
  }
  bool is_narrow_product(Id id) const {
    return graph_[id].is<Linear>() && !graph_[id].as<Linear>()->wide && !has_adapters(id);
  }
  /// With no other operator between them.
  bool is_product_before(Id id, Id next) const {
    return id < next && is_narrow_product(id) &&
           std::ranges::none_of(std::views::iota(id + 1, next), [&](Id other) { return is_operator(other); });
  }
  int tiles_of(Id product) const {
    return ceil_div(graph_[graph_[product].inputs[Linear::kWeight]].layout.rows, kWeightGroup);
  }

  /// Of the experts' inputs, up to their first product.
  bool needs_nothing_after(Id experts, Id router) const {
    return std::ranges::all_of(
        std::array{Experts::kX, Experts::kGain, Experts::kScales, Experts::kGateUp, Experts::kGateUpBias},
        [&](int place) {
          const Id input = graph_[experts].inputs[place];
          return input < router || graph_[input].is_external();
        });
  }

  ir::Graph& graph_;
  int cores_;
};

}  // namespace

void set_apart(ir::Graph& graph, const Machine& machine, const Schedule& schedule) {
  Separator separator(graph, machine.cores);
  for (Id id = 0; id < graph.size(); ++id) {
    if (graph[id].is<ir::DeltaRule>()) separator.set_gates_apart(id);
    if (!graph[id].is<Experts>()) continue;
    const Schedule own = schedule.of(graph[id].name);
    const int rows = graph[id].layout.rows;
    const bool is_unsorted = leaves_rows_unsorted(machine, own, rows);
    if (graph.is_model && own.sms.empty()) separator.set_router_apart(id, is_unsorted && rows > 1);
    if (!is_unsorted) continue;
    if (graph.is_model) separator.arrange_side_work(id);
    separator.set_norm_apart(id);
    if (graph.is_model && own.sms.empty()) separator.find_idle_cores(id);
  }
}

}  // namespace vdcores::passes
