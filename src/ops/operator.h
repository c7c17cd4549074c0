// What an operator is written against: ports for its handler and, on the host, the graph that it joins.
#pragma once

#include "isa/ports.h"

#if VD_HOST
#include "graph/graph.h"
#endif
