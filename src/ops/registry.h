// Every built-in handler. The CPU runtime has them all, and a GPU kernel those that its program calls.
#pragma once

#include "isa/signature.h"
#include "ops/add_norm.h"
#include "ops/attention/general_handlers.h"
#include "ops/copy.h"
#include "ops/experts/handlers.h"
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
#include "ops/speculation/handlers.h"

namespace vdcores {

template <bool Gelu, class... Format>
using ProductsOf = TypeList<
    NarrowLinear<1, Format, Gelu>..., NarrowLinear<2, Format, Gelu>..., NarrowLinear<4, Format, Gelu>...,
    NarrowLinear<8, Format, Gelu>..., NarrowLinear<16, Format, Gelu>..., NarrowLinear<32, Format, Gelu>...,
    WideProduct<16, Format, Gelu>..., WideProduct<32, Format, Gelu>..., WideProduct<64, Format, Gelu>...,
    WideProduct<128, Format, Gelu>..., WideProduct<256, Format, Gelu>..., FinishProduct<bf16, Gelu>,
    FinishProduct<float, Gelu>, NarrowLoraUp<Gelu>, WideLoraUp<Gelu>>;

template <bool Gelu, class... Format>
ProductsOf<Gelu, Format...> products_in(TypeList<Format...>);
template <class... A, class... B>
TypeList<A..., B...> operator+(TypeList<A...>, TypeList<B...>);

template <int... Dim>
using GeneralAttentionOf =
    TypeList<PrepareHeads, GeneralDecodeAttention<Dim>..., GeneralDecodeAttention<Dim, true>...,
             GeneralCausalAttention<Dim>..., GeneralCausalAttention<Dim, true>...>;

using OtherHandlers = TypeList<
    // Embeddings
    GatherWeights<formats::Packed12>, GatherWeights<formats::Fp8>,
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
    NarrowLoraDown<1>, NarrowLoraDown<2>, NarrowLoraDown<4>, NarrowLoraDown<8>, WideLoraDown,
    // Choosing tokens
    SummarizeLogits, ChooseGreedily, sampling::ScoreTokens, sampling::WeighTokens, sampling::DrawInSlice,
    sampling::JoinDraws,
    // Speculation
    TokenAttention<64>, TokenAttention<128>, TokenAttention<kAnyHeads>, TokenAttention<64, true>,
    TokenAttention<128, true>, TokenAttention<kAnyHeads, true>, speculation::SearchDraftLogits,
    speculation::ChooseDraft, sampling::ScoreDraftRows, speculation::AcceptDrafts, speculation::CountAccepted,
    // General operators
    GatherRows, CopyFloats, Arrange, Map, ReduceRows, ReduceColumns, Softmax, RmsNorm, AddNorm, LayerNorm,
    RotateHeads, ShiftRows, Splice, Reflow, TransposeTile, ChooseWhere, TakeLargest, PublishIndices>;

using BuiltInHandlers = decltype(products_in<false>(formats::All{}) + products_in<true>(formats::All{}) +
                                 GeneralAttentionOf<64, 256, 512, kAnyHeads>{} +
                                 experts::handlers_in(formats::All{}) + OtherHandlers{});

}  // namespace vdcores
