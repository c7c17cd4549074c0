// The parts of Qwen3.5 that its network for drafting tokens shares.
#pragma once

#include "vdcores/family.h"

namespace vdcores::graph::qwen {

/// Its gain is stored less one.
Value norm(const Module& m, const Config& config, const Value& x);
Value layer(const Module& m, const Config& config, Value x, bool is_recurrent);

}  // namespace vdcores::graph::qwen
