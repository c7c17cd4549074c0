#pragma once

#include "graph/graph.h"
#include "isa/program.h"

namespace vdcores {

/// Tiles and places a graph's operators, derives their dependencies from what they read and write,
/// and chooses links, flows and slots.
Program compile(const Graph& graph);

}  // namespace vdcores
