#pragma once

#include <utility>
#include <vector>

#include "runtime/cpu/core.h"
#include "runtime/handlers.h"

namespace vdcores {

/// Compiles handlers for the CPU. `headers` let a GPU's kernel be compiled from the same source.
template <class... Handler>
Handlers instantiate(TypeList<Handler...> /*handlers*/, std::vector<SourceFile> headers = {}) {
  return {{handler_name<Handler>()...},
          {&invoke<Handler, cpu::Core>...},
          {&typeid(Handler)...},
          std::move(headers)};
}

}  // namespace vdcores
