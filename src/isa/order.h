// Runs a program's streams abstractly, to learn what is certain to happen before what.
#pragma once

#include <vector>

#include "isa/program.h"

namespace vdcores {

struct TaskId {
  int core = 0;
  int index = 0;
};

/// A store of some task into a tensor.
struct Write {
  TaskId task;
  Region region;
  bool scattered = false;
};

/// For each tensor, everything that the program writes to it.
std::vector<std::vector<Write>> writes_by_tensor(const Program& program);

/// A count of finished tasks on every core.
using Clock = std::vector<int>;

struct Lifetime {
  Clock start;  // known to have finished before any task writes the tensor
  Clock end;    // includes every task that touches it

  bool ends_before(const Lifetime& later) const;
};

/// The lifetime of every arena tensor; others' are empty. Throws if the streams would deadlock.
std::vector<Lifetime> trace_lifetimes(const Program& program);

}  // namespace vdcores
