#pragma once

#include <string>

namespace vdcores {

/// Loads a library that CMake's `vdcores_add_plugin` built, for the rest of the process. Devices and engines
/// opened afterwards have its operators. Without this call, the one that VDCORES_PLUGIN names is loaded.
void load_plugin(const std::string& path);

}  // namespace vdcores
