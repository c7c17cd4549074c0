#pragma once

#include <cstdint>

namespace vdcores {

enum class DType : uint8_t { kBf16, kF32, kI32 };

}  // namespace vdcores
