// Places the operators around a model's router. Every core waits for the routing, so none of them should
// stand in its way.
#pragma once

#include <string>

#include "graph/graph.h"

namespace vdcores::experts {

/// For a router that follows the product of x, and comes last. If that product can do without the first few
/// cores, they get the router, and have it ready before x comes. Returns how many they are.
int set_router_apart(Graph& graph, const std::string& experts, Value x, Value logits);

/// For a router that other operators follow, such as a shared expert. It and the first of those get cores of
/// their own. Returns the others, which are the last product and what follows it: they can fill the wait
/// between the experts' two products.
Span arrange_side_work(Graph& graph, Value logits);

}  // namespace vdcores::experts
