#pragma once

#include <dlfcn.h>

#include "base/require.h"

namespace vdcores::gpu {

/// NVIDIA's libraries are opened at run time and stay open, so one binary serves machines with and without.
class SharedLibrary {
 public:
  explicit SharedLibrary(const std::string& path) : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {}

  explicit operator bool() const { return handle_ != nullptr; }

  /// Converts to a pointer to any function.
  struct Symbol {
    void* address;

    template <class Function>
    operator Function*() const {  // NOLINT(google-explicit-constructor)
      return reinterpret_cast<Function*>(address);
    }
  };

  Symbol operator[](const char* name) const {
    void* address = dlsym(handle_, name);
    require(address != nullptr, "NVIDIA's library lacks {}", name);
    return {address};
  }

 private:
  void* handle_;
};

}  // namespace vdcores::gpu
