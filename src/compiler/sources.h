#pragma once

#include "compiler/passes.h"

namespace vdcores::compiler {

/// What one task writes of a value.
struct Source {
  int task = 0;
  int port = 0;  // among the outputs
  Region region;
  Coverage coverage = Coverage::kAll;
};

using Sources = std::vector<const Source*>;

/// Each form in which a value is read costs its writers a store, and a task has few. Every layout is
/// sure of one in global memory; local links and second links get what is left.
class SpareStores {
 public:
  explicit SpareStores(size_t tasks) : left_(tasks, kMaxStores) {}

  void reserve(const Source& source, int stores) { left_[source.task] -= stores; }

  /// Takes one from each of the sources, or none at all.
  bool take(const Sources& sources) {
    bool suffice = true;
    for (const Source* source : sources) suffice = --left_[source->task] >= 0 && suffice;
    if (!suffice)
      for (const Source* source : sources) ++left_[source->task];
    return suffice;
  }

 private:
  std::vector<int> left_;  // by task
};

}  // namespace vdcores::compiler
