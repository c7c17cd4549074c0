#include "runtime/handlers.h"

#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "base/require.h"

namespace vdcores {

void Handlers::add(const Handlers& more) {
  for (size_t index = 0; index < more.names.size(); ++index) {
    require(std::ranges::count(names, more.names[index]) == 0,
            "the plugin's handler '{}' has the name of another; give it a kName of its own",
            more.names[index]);
    names.push_back(more.names[index]);
    functions.push_back(more.functions[index]);
    types.push_back(more.types[index]);
  }
  headers.insert(headers.end(), more.headers.begin(), more.headers.end());
}

std::string Handlers::type_of(const std::string& name) const {
  const auto found = std::ranges::find(names, name);
  require(found != names.end(), "{} is not among the handlers", name);
  return source_name_of(*types[found - names.begin()]);
}

std::string source_name_of(const std::type_info& info) {
  const std::unique_ptr<char, decltype(&std::free)> spelled(
      abi::__cxa_demangle(info.name(), nullptr, nullptr, nullptr), std::free);
  std::string type = spelled.get();
  // Its members are found without it.
  constexpr std::string_view kUnnamed = "(anonymous namespace)::";
  for (size_t at = 0; (at = type.find(kUnnamed)) != std::string::npos;) type.erase(at, kUnnamed.size());
  return type;
}

}  // namespace vdcores
