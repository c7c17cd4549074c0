// A model may have other operators between its router and its experts, such as a shared expert. Every core
// waits for the routing, so none of them should stand in its way.
#pragma once

#include "graph/graph.h"

namespace vdcores::experts {

/// Gives the router and the first of those operators cores of their own. Returns the others, which are the
/// last product and what follows it: they can fill the wait between the experts' two products.
Span arrange_side_work(Graph& graph, Value logits);

}  // namespace vdcores::experts
