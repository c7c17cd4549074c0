#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "isa/program.h"

namespace vdcores {

/// What a program would do, found without a device: the listings of `cores`, then the bytes that each
/// operator and each core reads, and how evenly. `table` is a step table, if the program takes one.
std::string inspect(const Program& program, std::span<const int32_t> table = {},
                    const std::vector<int>& cores = {0});

}  // namespace vdcores
