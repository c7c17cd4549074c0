#include "ops/backends/backends.h"
#include "ops/registry.h"
#include "runtime/instantiate.h"

namespace vdcores {

Handlers built_in_handlers() { return instantiate(BuiltInHandlers{}, {{"ops/registry.h"}}); }

}  // namespace vdcores
