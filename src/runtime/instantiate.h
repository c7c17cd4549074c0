#pragma once

#include <utility>
#include <vector>

#include "runtime/cpu/core.h"
#include "runtime/handlers.h"

namespace vdcores {

/// Variants that differ only on a GPU name one of them as `OnCpu`, and share its code.
template <class Handler>
constexpr auto cpu_function() {
  if constexpr (requires { typename Handler::OnCpu; }) {
    return &invoke<typename Handler::OnCpu, cpu::Core>;
  } else {
    return &invoke<Handler, cpu::Core>;
  }
}

/// Compiles handlers for the CPU. `headers` let a GPU's kernel be compiled from the same source.
template <class... Handler>
Handlers instantiate(TypeList<Handler...> /*handlers*/, std::vector<SourceFile> headers = {}) {
  return {
      {handler_name<Handler>()...}, {cpu_function<Handler>()...}, {&typeid(Handler)...}, std::move(headers)};
}

}  // namespace vdcores
