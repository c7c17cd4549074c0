// `quant_method: mxfp4`, as gpt-oss has it. Stacked matrices are read as one.
#include "checkpoint/quantized/scheme.h"

namespace vdcores::schemes {

Scheme mxfp4(const JsonValue& config) {
  static constexpr Block kGroup{1, 32};
  const auto find = [](Siblings& weight) -> std::optional<QuantizedMatrix> {
    if (!weight.ends_in("_blocks")) return {};
    return QuantizedMatrix(
        {Code::kE2m1,
         weight.take("_blocks", {"U8"}, {.nibbles = Arrangement::Nibbles::kOfRow, .row_extents = 2}),
         weight.take("_scales", {"U8", "F8_E8M0"}),
         {kGroup}});
  };
  return {.usual_format = checked_format(Code::kE2m1, kGroup, config), .find = find};
}

}  // namespace vdcores::schemes
