#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <string_view>

#include "headers_digest.h"
#include "ops/backends/backends.h"
#include "ops/plugin.h"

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
  // Before any of its code runs, since that may lay out every type differently.
  const auto* digest = static_cast<const char*>(dlsym(library, "vdcores_plugin_headers"));
  require(digest != nullptr && std::string_view(digest) == VDCORES_HEADERS_DIGEST,
          "the plugin '{}' was built against other headers than this VDCores {}; build it again", path,
          VDCORES_VERSION);
  const Plugin* found = entry();
  built_in_handlers().add(found->handlers);  // refuses a name that is taken
  return found;
}

}  // namespace

void adopt_plugin(const Plugin& itself) { loaded().plugin = &itself; }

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
