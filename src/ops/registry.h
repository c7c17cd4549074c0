// Every built-in handler. The CPU runtime has them all, and a GPU kernel those that its program calls.
#pragma once

#include "isa/signature.h"
#include "ops/add_norm.h"
#include "ops/attention/handlers.h"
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
#include "ops/recurrent/tile_handlers.h"
#include "ops/rms_norm.h"
#include "ops/sampling/draw.h"
#include "ops/select/handlers.h"
#include "ops/sequence/handlers.h"
#include "ops/shape/handlers.h"
#include "ops/softmax.h"
#include "ops/speculation/lookup.h"

namespace vdcores {

template <bool Gelu, class... Format>
using ProductsOf = TypeList<
    NarrowLinear<1, Format, Gelu>..., NarrowLinear<2, Format, Gelu>..., NarrowLinear<4, Format, Gelu>...,
    NarrowLinear<8, Format, Gelu>..., NarrowLinear<16, Format, Gelu>..., OrderedLinear<1, Format, Gelu>...,
    OrderedLinear<2, Format, Gelu>..., OrderedLinear<4, Format, Gelu>..., OrderedLinear<8, Format, Gelu>...,
    OrderedLinear<16, Format, Gelu>..., WideProduct<16, Format, Gelu>..., WideProduct<32, Format, Gelu>...,
    WideProduct<64, Format, Gelu>..., WideProduct<128, Format, Gelu>..., WideProduct<256, Format, Gelu>...,
    FinishProduct<bf16, Gelu>, FinishProduct<float, Gelu>, NarrowLoraUp<Gelu>, WideLoraUp<Gelu>>;

template <bool Gelu, class... Format>
ProductsOf<Gelu, Format...> products_in(TypeList<Format...>);
template <class... Format>
TypeList<AddingProduct<128, Format>..., AddingProduct<256, Format>...> adding_products_in(
    TypeList<Format...>);
template <class... Format>
TypeList<StackedLinear<8, Format>..., StackedLinear<16, Format>..., StackedLinear<8, Format, true>...,
         StackedLinear<16, Format, true>...>
    stacked_products_in(TypeList<formats::Bf16, Format...>);
template <class... A, class... B>
TypeList<A..., B...> operator+(TypeList<A...>, TypeList<B...>);

template <bool Fp8, int... Dim>
using CausalAttentionOf =
    TypeList<CausalAttention<Dim, Fp8, Prompts::kNone>..., CausalAttention<Dim, Fp8>...>;
template <bool Fp8, class Heads, int... Dim>
using DecodeAttentionOf = TypeList<DecodeAttention<Dim, Fp8, Heads>...>;
template <bool Fp8>
using AttentionOf = decltype(DecodeAttentionOf<Fp8, PlainHeads<false>, 64, 128, kAnyHeads>{} +
                             DecodeAttentionOf<Fp8, PlainHeads<true>, 64, 128, kAnyHeads>{} +
                             DecodeAttentionOf<Fp8, GeneralHeads, 64, 256, 512, kAnyHeads>{} +
                             CausalAttentionOf<Fp8, 64, 128, 256, 512, kAnyHeads>{});

template <int... Dim>
using OrderedAttentionOf = TypeList<DecodeAttention<Dim, false, PlainHeads<false>, false, true>...,
                                    DecodeAttention<Dim, false, PlainHeads<false>, true, true>...>;

using OtherHandlers = TypeList<
    // Around products
    SumParts<8>, SumParts<16>, BeginNorm,
    // Embeddings
    GatherWeights<formats::Packed12>, GatherWeights<formats::Fp8>,
    // Attention
    RotateAndAppend<>, RotateAndAppend<true>, PrepareHeads,
    DecodeAttention<64, false, PlainHeads<false>, true>, DecodeAttention<128, false, PlainHeads<false>, true>,
    CausalAttention<64, false, Prompts::kInLongBlocks>, CausalAttention<128, false, Prompts::kInLongBlocks>,
    CausalAttention<256, false, Prompts::kInLongBlocks>, MergeAttention,
    // Recurrent layers
    delta::DeltaRule, delta::PrepareDeltaTiles, delta::DeltaTiles,
    // Adapters
    NarrowLoraDown<1>, NarrowLoraDown<2>, NarrowLoraDown<4>, NarrowLoraDown<8>, WideLoraDown,
    // Choosing tokens
    SummarizeLogits, ChooseGreedily, sampling::ScoreTokens, sampling::WeighTokens, sampling::DrawInSlice,
    sampling::JoinDraws,
    // Speculation
    speculation::SearchDraftLogits, speculation::ChooseDraft, sampling::ScoreDraftRows,
    speculation::AcceptDrafts, speculation::PatchTables, speculation::CountAccepted,
    speculation::LookUpDrafts,
    // General operators
    GatherRows, CopyRows, CopyFloats, Arrange, Map, ReduceRows, ReduceColumns, Softmax, RmsNorm, AddNorm,
    LayerNorm, RotateHeads, GrowQueries, ShiftRows, Splice, Reflow, TransposeTile, ChooseWhere, TakeLargest,
    PublishIndices>;

using BuiltInHandlers = decltype(products_in<false>(formats::All{}) + products_in<true>(formats::All{}) +
                                 stacked_products_in(formats::All{}) + adding_products_in(formats::All{}) +
                                 AttentionOf<false>{} + AttentionOf<true>{} + OrderedAttentionOf<64, 128>{} +
                                 experts::handlers_in(formats::All{}) + OtherHandlers{});

}  // namespace vdcores
