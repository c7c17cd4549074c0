#pragma once

#include <set>
#include <string>

#include "isa/machine.h"

namespace vdcores {

/// All that tells one GPU kernel from another. Sizes and placement are the program's, and need no new kernel.
struct KernelSpec {
  std::set<std::string> handlers;
  bool bulk_copies = true;
  bool traced = false;

  /// For the operators of a graph or of a program.
  template <class Nodes>
  static KernelSpec of(const Nodes& nodes, const Machine& machine) {
    KernelSpec spec{.bulk_copies = machine.bulk_copies};
    for (const auto& node : nodes) spec.handlers.insert(node.handler);
    return spec;
  }

  auto operator<=>(const KernelSpec&) const = default;
};

}  // namespace vdcores
