#pragma once

#include <string>

#include "isa/program.h"

namespace vdcores {

/// One core's tasks, each with its loads and stores.
std::string listing(const Program& program, int core);

/// The machine, and how its memory is divided.
std::string memory_plan(const Program& program);

/// The program's plan of memory, then every core's listing.
std::string listing(const Program& program);

/// A memory micro-op, as listings and error messages show it.
std::string describe(const Program& program, const Load& load);

}  // namespace vdcores
