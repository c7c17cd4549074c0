#pragma once

#include "isa/signature.h"
#include "ops/experts/products.h"
#include "ops/experts/routing.h"
#include "ops/experts/rows.h"

namespace vdcores::experts {

template <class... Format>
TypeList<RouteLoneRow, RouteFewRows, ChooseExperts, SortChoices, ListSources, GatherSheaves, MixExperts,
         NarrowExperts<1, Format>..., NarrowExperts<2, Format>..., NarrowExperts<4, Format>...,
         NarrowExperts<8, Format>..., WideExperts<16, Format>..., WideExperts<32, Format>...,
         WideExperts<64, Format>..., WideExperts<128, Format>..., WideExperts<256, Format>...>
    handlers_in(TypeList<Format...>);

}  // namespace vdcores::experts
