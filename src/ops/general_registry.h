// The handlers that only users' graphs call. They are listed apart from the engine's, so that a change to
// one does not compile the engine's kernels again.
#pragma once

#include "ops/copy.h"
#include "ops/layer_norm.h"
#include "ops/matmul.h"
#include "ops/registry.h"
#include "ops/softmax.h"

namespace vdcores {

using GeneralOnly = TypeList<Map, ReduceRows, ReduceColumns, Softmax, LayerNorm, Arrange, CopyFloats>;

using GeneralHandlers = Joined<Joined<NarrowOnly, WideHandlers>, GeneralOnly>;
using BuiltInHandlers = Joined<AllHandlers, GeneralOnly>;

}  // namespace vdcores
