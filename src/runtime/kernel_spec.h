#pragma once

#include <set>
#include <string>
#include <typeinfo>
#include <vector>

#include "isa/machine.h"

namespace vdcores {

/// All that tells one GPU kernel from another. Sizes and placement are the program's, and need no new kernel.
struct KernelSpec {
  std::set<std::string> handlers;
  bool bulk_copies = true;
  bool traced = false;

  /// For the operators of a graph or of a program.
  template <class Nodes>
  static KernelSpec of(const Nodes& nodes, const Machine& machine,
                       const std::vector<std::string>& spare = {}) {
    KernelSpec spec{.handlers = {spare.begin(), spare.end()}, .bulk_copies = machine.bulk_copies};
    for (const auto& node : nodes) spec.handlers.insert(node.handler);
    return spec;
  }

  auto operator<=>(const KernelSpec&) const = default;
};

/// A plain kernel, which calls an object once for each index; see `Backend::for_each`.
struct JobSpec {
  const char* header;  // that defines the type
  const std::type_info* type;

  template <class Job>
  static JobSpec of() {
    return {Job::kHeader, &typeid(Job)};
  }
};

}  // namespace vdcores
