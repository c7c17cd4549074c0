#include "ops/backends/backends.h"
#include "ops/registry.h"
#include "runtime/cpu/cpu_backend.h"

namespace vdcores {

std::unique_ptr<Backend> open_cpu(int threads, const std::optional<Machine>& imitated) {
  return cpu::make_backend(cpu::instantiate(AllHandlers{}), threads, imitated);
}

}  // namespace vdcores
