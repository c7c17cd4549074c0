#include "ops/experts/side_work.h"

#include <algorithm>

#include "ops/formats/format.h"

namespace vdcores::experts {
namespace {

constexpr int kFewestCores = 16;

bool is_product(const Node& node) { return node.handler.starts_with("linear"); }
bool is_placed(const Node& node) { return node.cores.size > 0; }

}  // namespace

// Those cores are also where a small step's attention runs, which makes them the last to finish the product.
int set_router_apart(Graph& graph, const std::string& experts, Value x, Value logits) {
  constexpr int kMostTiles = 2;  // of the router on one core, beyond which it would lose what it gains
  const std::vector<Node>& nodes = graph.nodes();
  const int router = static_cast<int>(nodes.size()) - 1, product = router - 1, cores = graph.machine().cores;
  const auto makes = [&](int node, Value value) {
    return nodes[node].name == graph.name_of(value) && is_product(nodes[node]) && !is_placed(nodes[node]);
  };
  if (!graph.is_tuned() || cores < kFewestCores || product < 0 || !makes(router, logits) ||
      !makes(product, x) || !graph.schedule().of(experts).sms.empty())
    return 0;
  const int tiles = ceil_div(x.cols, kWeightGroup), router_tiles = ceil_div(logits.cols, kWeightGroup);
  const int spare = cores - ceil_div(tiles, ceil_div(tiles, cores));
  if (router_tiles > kMostTiles * spare) return 0;
  graph.confine({product, 1}, {spare, cores - spare});
  graph.confine({router, 1}, {0, lesser(spare, router_tiles)});
  return spare;
}

Span arrange_side_work(Graph& graph, Value logits) {
  const std::vector<Node>& nodes = graph.nodes();
  const int end = static_cast<int>(nodes.size()), cores = graph.machine().cores;
  int router = end - 1, last = end - 1;
  while (router >= 0 && nodes[router].name != graph.name_of(logits)) --router;
  while (last > greater(router, 0) && !is_product(nodes[last])) --last;
  // Adapters have placed their operators already.
  if (router < 0 || last <= router || std::any_of(nodes.begin() + router, nodes.end(), is_placed)) return {};

  // The last core has the fewest units, so it takes all that is small.
  int free = cores - 1;
  for (int node = router; node < last && cores >= kFewestCores; ++node) {
    const int tasks =
        is_product(nodes[node])
            ? static_cast<int>(nodes[node].lower(graph.machine(), graph.schedule()).take().size())
            : 1;
    if (node == router) {
      const int own = lesser(tasks, cores / 4);
      graph.confine({node, 1}, {free -= own, own});
    } else {
      graph.confine({node, 1}, tasks == 1 ? Span{cores - 1, 1} : Span{0, free});
    }
  }
  return {last, end - last};
}

}  // namespace vdcores::experts
