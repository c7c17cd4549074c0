#include "ops/backends/backends.h"
#include "ops/general_registry.h"
#include "ops/plugin.h"
#include "runtime/cpu/cpu_backend.h"

namespace vdcores {

cpu::Handlers built_in_cpu_handlers() { return cpu::instantiate(BuiltInHandlers{}); }

std::unique_ptr<Backend> open_cpu(int threads, const std::optional<Machine>& imitated) {
  if (plugin().open_cpu != nullptr) return plugin().open_cpu(threads, imitated);
  return cpu::make_backend(built_in_cpu_handlers(), threads, imitated);
}

}  // namespace vdcores
