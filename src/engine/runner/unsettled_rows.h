#pragma once

#include <span>

#include "compiler/graph/step_format.h"
#include "engine/runner/patched_tables.h"

namespace vdcores {

/// Finds all that a written table says of its rows' positions, and has it move on with the drafts that are
/// accepted. `owners` has the sequence of each row but the padding.
void vary_positions(const StepFormat& format, const StateCounts& state,
                    std::span<const StepSequence* const> owners, StepTable& table, PatchedTables& patched);

}  // namespace vdcores
