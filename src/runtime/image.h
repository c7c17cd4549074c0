#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "isa/encoding.h"
#include "isa/verifier.h"

namespace vdcores {

/// Gives the device address of a constant or state tensor.
using Bindings = std::function<std::byte*(const Tensor&)>;

/// A program encoded for one runtime. Every array has the cores' streams end to end.
struct Image {
  std::vector<code::CoreIndex> cores;
  std::vector<code::Task> tasks;
  std::vector<code::Load> loads;
};

/// `handlers` names the runtime's handlers in order, and has all that the program calls.
Image encode(const VerifiedProgram& program, std::span<const std::string> handlers, const Bindings& bindings);

}  // namespace vdcores
