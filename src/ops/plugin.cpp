#include "ops/plugin.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <string_view>

namespace vdcores {
namespace {

struct Loaded {
  std::mutex mutex;
  const Plugin* plugin = nullptr;
};

Loaded& loaded() {
  static Loaded state;
  return state;
}

// The library stays for good, since back ends and graphs point into its code.
const Plugin* open(const std::string& path) {
  std::error_code ignored;
  void* library = dlopen(std::filesystem::absolute(path, ignored).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) refuse("the plugin '{}' cannot be loaded: {}", path, dlerror());
  const auto entry = reinterpret_cast<const Plugin* (*)()>(dlsym(library, "vdcores_plugin"));
  require(entry != nullptr, "'{}' is not a plugin; build one with vdcores_add_plugin", path);
  const Plugin* found = entry();
  require(std::string_view(found->version) == VDCORES_VERSION,
          "the plugin '{}' is for VDCores {}, and this is {}; build it again", path, found->version,
          VDCORES_VERSION);
  return found;
}

}  // namespace

void load_plugin(const std::string& path) {
  const std::scoped_lock lock(loaded().mutex);
  const Plugin* found = open(path);
  require(loaded().plugin == nullptr || loaded().plugin == found,
          "the plugin '{}' would be a second one; list all operators in one vdcores_add_plugin", path);
  loaded().plugin = found;
}

const Plugin& plugin() {
  static const Plugin kNone;
  static const char* const kPath = std::getenv("VDCORES_PLUGIN");
  const std::scoped_lock lock(loaded().mutex);
  if (loaded().plugin == nullptr && kPath != nullptr && *kPath != '\0') loaded().plugin = open(kPath);
  return loaded().plugin != nullptr ? *loaded().plugin : kNone;
}

}  // namespace vdcores
