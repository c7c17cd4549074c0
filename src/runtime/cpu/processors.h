// How many threads a host is good for.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

namespace vdcores::cpu {

/// How many threads of this process can run at once.
int available_threads();

/// One for each fast physical core that this process may use, within its CPU quota. Every phase of a step
/// waits for its slowest thread, so a hyperthread or an efficiency core costs more than it gives.
int default_threads();

/// `default_threads` for a Linux host whose /sys and /proc are under `root`, and these processors of it.
int default_threads(const std::filesystem::path& root, std::span<const int> allowed);

/// No more threads than have work in a layer whose weights are this large.
int default_threads_for(int64_t layer_bytes);

}  // namespace vdcores::cpu
