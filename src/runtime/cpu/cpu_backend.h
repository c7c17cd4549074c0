#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/backend.h"
#include "runtime/cpu/core.h"

namespace vdcores::cpu {

struct Handlers {
  Backend::HandlerSet names;
  std::vector<void (*)(Core&, const code::Task&)> functions;
};

template <class... Handler>
Handlers instantiate(TypeList<Handler...> /*handlers*/) {
  return {{handler_name<Handler>()...}, {&invoke<Handler, Core>...}};
}

/// Runs any machine's programs on `threads` threads; 0 takes `default_threads()`.
std::unique_ptr<Backend> make_backend(Handlers handlers, int threads,
                                      const std::optional<Machine>& imitated = {});

}  // namespace vdcores::cpu
