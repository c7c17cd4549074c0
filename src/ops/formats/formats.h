// Every weight format. A new one is a type as format.h describes, and a place in this list.
#pragma once

#include "isa/signature.h"
#include "ops/formats/fp4.h"
#include "ops/formats/fp8.h"
#include "ops/formats/int4.h"
#include "ops/formats/packed12.h"

namespace vdcores::formats {

using All = TypeList<Bf16, Packed12, Fp8, Fp8Blocks, Int4<128>, Int4<32>, MxFp4, NvFp4>;

template <class Format, class... Listed>
constexpr WeightFormat place_in(TypeList<Listed...> /*list*/) {
  uint8_t place = 0;
  static_cast<void>(((!std::is_same_v<Format, Listed> && ++place > 0) && ...));
  return WeightFormat{place};
}

template <class Format>
constexpr WeightFormat kId = place_in<Format>(All{});

/// Returns `visit.template operator()<Format>()`.
template <class Visit, class First, class... Rest>
decltype(auto) with_format(WeightFormat id, Visit visit, TypeList<First, Rest...> /*list*/) {
  if constexpr (sizeof...(Rest) > 0)
    if (id != kId<First>) return with_format(id, visit, TypeList<Rest...>{});
  return visit.template operator()<First>();
}

template <class Visit>
decltype(auto) with_format(WeightFormat id, Visit visit) {
  return with_format(id, visit, All{});
}

}  // namespace vdcores::formats
