#pragma once

#include <memory>
#include <vector>

#include "engine/runner.h"
#include "graph/step_table.h"
#include "runtime/backend.h"

namespace vdcores {

/// A run whose table has been written.
struct PreparedRun {
  std::shared_ptr<Executable> executable;
  StepTable table;
  std::vector<std::byte*> arguments;
  int patched_at = kNone;  ///< Where the table lies among its step's `PatchedTables`, if it does.
};

}  // namespace vdcores
