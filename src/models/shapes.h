#pragma once

#include <string>
#include <string_view>

namespace vdcores {

/// The `config.json` of one of `shape_names()`, so that another engine can be given the same model.
std::string shape_config_text(std::string_view name);

}  // namespace vdcores
