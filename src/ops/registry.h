// Every handler. A program runs in the first GPU kernel whose list has all that it calls; they are
// apart so that wide tiles do not take decode's registers and instruction cache.
#pragma once

#include "ops/attention/handlers.h"
#include "ops/gather_rows.h"
#include "ops/greedy.h"
#include "ops/linear/finish.h"
#include "ops/linear/narrow.h"
#include "ops/linear/wide.h"
#include "ops/lora/handlers.h"
#include "ops/rms_norm.h"
#include "ops/sampling/draw.h"

namespace vdcores {

template <class... A, class... B>
TypeList<A..., B...> concatenate(TypeList<A...>, TypeList<B...>);

template <class A, class B>
using Joined = decltype(concatenate(A{}, B{}));

using CommonHandlers = TypeList<MergeAttention, GatherRows, SummarizeLogits, ChooseGreedily>;

using NarrowOnly = TypeList<NarrowLinear<1>, NarrowLinear<2>, NarrowLinear<4>, NarrowLinear<8>,  //
                            DecodeAttention<64>, DecodeAttention<128>, DecodeAttention<kAnyHeads>>;

using WideOnly =
    TypeList<WideProduct<16>, WideProduct<32>, WideProduct<64>, WideProduct<128>, WideProduct<256>,
             FinishProduct<bf16>, FinishProduct<float>, RmsNorm, RotateAndAppend, CausalAttention<64>,
             CausalAttention<128>, CausalAttention<kAnyHeads>>;

using SamplingHandlers =
    TypeList<sampling::ScoreTokens, sampling::WeighTokens, sampling::DrawInSlice, sampling::JoinDraws>;

using NarrowLora =
    TypeList<NarrowLoraDown<1>, NarrowLoraDown<2>, NarrowLoraDown<4>, NarrowLoraDown<8>, NarrowLoraUp>;
using WideLora = TypeList<WideLoraDown, WideLoraUp>;

using NarrowHandlers = Joined<NarrowOnly, CommonHandlers>;
using WideHandlers = Joined<WideOnly, CommonHandlers>;
using NarrowLoraHandlers = Joined<NarrowLora, NarrowHandlers>;
using WideLoraHandlers = Joined<WideLora, WideHandlers>;
using AllHandlers = Joined<Joined<Joined<NarrowOnly, NarrowLora>, WideLoraHandlers>, SamplingHandlers>;

}  // namespace vdcores
