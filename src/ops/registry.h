// Every built-in handler. The CPU runtime has them all, and a GPU kernel those that its program calls.
#pragma once

#include "isa/signature.h"
#include "ops/attention/handlers.h"
#include "ops/copy.h"
#include "ops/formats/formats.h"
#include "ops/formats/gather.h"
#include "ops/greedy.h"
#include "ops/layer_norm.h"
#include "ops/linear/finish.h"
#include "ops/linear/narrow.h"
#include "ops/linear/wide.h"
#include "ops/lora/handlers.h"
#include "ops/matmul.h"
#include "ops/recurrent/handlers.h"
#include "ops/rms_norm.h"
#include "ops/sampling/draw.h"
#include "ops/select/handlers.h"
#include "ops/sequence/handlers.h"
#include "ops/shape/handlers.h"
#include "ops/softmax.h"

namespace vdcores {

template <class... Format>
using ProductsOf =
    TypeList<NarrowLinear<1, Format>..., NarrowLinear<2, Format>..., NarrowLinear<4, Format>...,
             NarrowLinear<8, Format>..., NarrowLinear<16, Format>..., NarrowLinear<32, Format>...,
             WideProduct<16, Format>..., WideProduct<32, Format>..., WideProduct<64, Format>...,
             WideProduct<128, Format>..., WideProduct<256, Format>...>;

template <class... Format>
ProductsOf<Format...> products_in(TypeList<Format...>);
template <class... A, class... B>
TypeList<A..., B...> concatenate(TypeList<A...>, TypeList<B...>);

using OtherHandlers = TypeList<
    // Around products
    FinishProduct<bf16>, FinishProduct<float>, GatherWeights<formats::Packed12>, GatherWeights<formats::Fp8>,
    // Attention
    DecodeAttention<64>, DecodeAttention<128>, DecodeAttention<kAnyHeads>, RotateAndAppend<>,
    CausalAttention<64>, CausalAttention<128>, CausalAttention<kAnyHeads>, MergeAttention,
    // The same with a cache in fp8
    DecodeAttention<64, true>, DecodeAttention<128, true>, DecodeAttention<kAnyHeads, true>,
    RotateAndAppend<true>, CausalAttention<64, true>, CausalAttention<128, true>,
    CausalAttention<kAnyHeads, true>,
    // Recurrent layers
    DeltaRule<1>, DeltaRule<delta::kTileRows>,
    // Adapters
    NarrowLoraDown<1>, NarrowLoraDown<2>, NarrowLoraDown<4>, NarrowLoraDown<8>, NarrowLoraUp, WideLoraDown,
    WideLoraUp,
    // Choosing tokens
    SummarizeLogits, ChooseGreedily, sampling::ScoreTokens, sampling::WeighTokens, sampling::DrawInSlice,
    sampling::JoinDraws,
    // General operators
    GatherRows, CopyFloats, Arrange, Map, ReduceRows, ReduceColumns, Softmax, RmsNorm, LayerNorm, RotateHeads,
    ShiftRows, Splice, Reflow, TransposeTile, ChooseWhere, TakeLargest, PublishIndices>;

using BuiltInHandlers = decltype(concatenate(products_in(formats::All{}), OtherHandlers{}));

}  // namespace vdcores
