#pragma once

namespace vdcores::bench {

/// Runs `vdcores-bench inspect` or `vdcores-bench trace`, and returns false for any other command line.
bool run_inspect_or_trace(int argc, const char* const* argv);

}  // namespace vdcores::bench
