// The runtimes, with the built-in handlers and those of the plugin that is loaded.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "runtime/backend.h"
#include "runtime/handlers.h"

namespace vdcores {

Handlers built_in_handlers();
/// With those of the plugin.
Handlers all_handlers();

inline constexpr int kMostCpuThreads = 1024;

/// With 0 threads, one for each fast core. Programs are compiled for `imitated`, if that is given.
std::unique_ptr<Backend> open_cpu(int threads = 0, const std::optional<Machine>& imitated = {});

/// Throws `InputError` with the cause if that GPU cannot be used.
std::unique_ptr<Backend> open_gpu(int index = 0,
                                  const std::function<void(const std::string&)>& on_notice = {});

/// Opens "cpu", "cuda", "cuda:N" or "auto". When "auto" passes over a GPU that is there, it says why.
std::unique_ptr<Backend> open_device(const std::string& device, int threads,
                                     const std::function<void(const std::string&)>& on_notice);

}  // namespace vdcores
