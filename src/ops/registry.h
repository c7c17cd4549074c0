// Every built-in handler. The CPU runtime has them all, and a GPU kernel those that its program calls.
#pragma once

#include "isa/signature.h"
#include "ops/attention/handlers.h"
#include "ops/copy.h"
#include "ops/greedy.h"
#include "ops/layer_norm.h"
#include "ops/linear/finish.h"
#include "ops/linear/narrow.h"
#include "ops/linear/wide.h"
#include "ops/lora/handlers.h"
#include "ops/matmul.h"
#include "ops/rms_norm.h"
#include "ops/sampling/draw.h"
#include "ops/select/handlers.h"
#include "ops/sequence/handlers.h"
#include "ops/shape/handlers.h"
#include "ops/softmax.h"

namespace vdcores {

using BuiltInHandlers = TypeList<
    // Products
    NarrowLinear<1>, NarrowLinear<2>, NarrowLinear<4>, NarrowLinear<8>, WideProduct<16>, WideProduct<32>,
    WideProduct<64>, WideProduct<128>, WideProduct<256>, FinishProduct<bf16>, FinishProduct<float>,
    // Attention
    DecodeAttention<64>, DecodeAttention<128>, DecodeAttention<kAnyHeads>, RotateAndAppend,
    CausalAttention<64>, CausalAttention<128>, CausalAttention<kAnyHeads>, MergeAttention,
    // Adapters
    NarrowLoraDown<1>, NarrowLoraDown<2>, NarrowLoraDown<4>, NarrowLoraDown<8>, NarrowLoraUp, WideLoraDown,
    WideLoraUp,
    // Choosing tokens
    SummarizeLogits, ChooseGreedily, sampling::ScoreTokens, sampling::WeighTokens, sampling::DrawInSlice,
    sampling::JoinDraws,
    // General operators
    GatherRows, CopyFloats, Arrange, Map, ReduceRows, ReduceColumns, Softmax, RmsNorm, LayerNorm, RotateHeads,
    ShiftRows, Splice, Reflow, TransposeTile, ChooseWhere, TakeLargest, PublishIndices>;

}  // namespace vdcores
