#pragma once

#include <span>

#include "runtime/handlers.h"

namespace vdcores::gpu {

/// The library's own headers. cmake/EmbedHeaders.cmake writes the definition.
std::span<const SourceFile> device_headers();

}  // namespace vdcores::gpu
