#include "ops/experts/side_work.h"

#include <algorithm>

namespace vdcores::experts {

Span arrange_side_work(Graph& graph, Value logits) {
  constexpr int kFewestCores = 16;
  const std::vector<Node>& nodes = graph.nodes();
  const int end = static_cast<int>(nodes.size()), cores = graph.machine().cores;
  const auto is_product = [&](int node) { return nodes[node].handler.starts_with("linear"); };
  int router = end - 1, last = end - 1;
  while (router >= 0 && nodes[router].name != graph.name_of(logits)) --router;
  while (last > greater(router, 0) && !is_product(last)) --last;
  // Adapters have placed their operators already.
  const auto is_placed = [](const Node& node) { return node.cores.size > 0; };
  if (router < 0 || last <= router || std::any_of(nodes.begin() + router, nodes.end(), is_placed)) return {};

  // The last core has the fewest units, so it takes all that is small.
  int free = cores - 1;
  for (int node = router; node < last && cores >= kFewestCores; ++node) {
    const int tasks =
        is_product(node)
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
