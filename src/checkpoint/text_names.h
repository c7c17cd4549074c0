// A model that can also see keeps its text model in a module "language_model", at a depth that has changed
// between versions of transformers. Families know only the names that the text model has on its own.
#pragma once

#include <string>
#include <string_view>

namespace vdcores {

/// "model.norm" for "model.language_model.norm" and for "language_model.model.norm".
inline std::string text_name(std::string_view stored) {
  constexpr std::string_view kModule = "language_model.";
  std::string name(stored);
  if (const size_t at = name.find(kModule); at != std::string::npos && (at == 0 || name[at - 1] == '.'))
    name.erase(at, kModule.size());
  return name;
}

}  // namespace vdcores
