#pragma once

#include <string>

#include "compiler/compiler.h"
#include "isa/listing.h"
#include "isa/verifier.h"
#include "support/devices.h"
#include "support/small_graphs.h"

namespace vdcores::testing {

inline Graph graph_on(int sms, const std::string& schedule = "") {
  return Graph(small_gpu(sms), Schedule::parse(schedule));
}

inline Program verified(const Graph& graph) { return *VerifiedProgram(compile(graph)); }

/// Begins with a line break, so that a raw string can begin with one too.
inline std::string listing_of(const Graph& graph, int core) { return "\n" + listing(verified(graph), core); }

/// The core of each of an operator's tasks, rising.
inline std::vector<int> cores_of(const Program& program, const std::string& name) {
  std::vector<int> cores;
  for (int core = 0; core < std::ssize(program.cores); ++core)
    for (const Task& task : program.cores[core].tasks)
      if (program.nodes[task.node].name == name) cores.push_back(core);
  return cores;
}

}  // namespace vdcores::testing
