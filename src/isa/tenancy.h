#pragma once

#include <vector>

#include "isa/program.h"

namespace vdcores {

/// A held load or a local tensor, and the tasks of its core between which it needs held memory.
struct Tenancy {
  int tensor = -1;
  Flow flow = Flow::kBulk;
  int load = -1;  // -1 for a local tensor
  int bytes = 0;
  int first_task = 0;
  int last_task = 0;
};

/// One core's tenancies, in the order of their first tasks.
std::vector<Tenancy> tenancies(const Program& program, const CoreStreams& streams);

}  // namespace vdcores
