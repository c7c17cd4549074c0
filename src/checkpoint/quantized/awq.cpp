// AutoAWQ's "GEMM" files. All tensors have a column for each output.
#include "checkpoint/quantized/scheme.h"

namespace vdcores::schemes {

Scheme awq(const JsonValue& config) {
  require_four_bits(config[config["bits"] ? "bits" : "w_bit"]);
  one_of(config["version"], {"gemm"});
  one_of(config["format"], {"gemm"});
  if (const JsonValue backend = config["backend"]; backend && backend.string() == "llm-awq")
    backend.reject("only AutoAWQ's layout can be read");
  const JsonValue size = config[config["group_size"] ? "group_size" : "q_group_size"];
  const Block group = int4_group(size);
  const bool has_zeros = config["zero_point"].boolean_or(true);

  const auto find = [=](Siblings& module) -> std::optional<QuantizedMatrix> {
    constexpr Arrangement kPacked{Arrangement::Nibbles::kOfColumnEvenFirst, true};
    if (!module.ends_in(".qweight")) return {};
    QuantizedParts parts{Code::kInt4,
                         module.take("qweight", {"I32"}, kPacked),
                         module.take_scales("scales", {.is_transposed = true}),
                         {group}};
    // AWQ's own kernels subtract stored zero points, whatever the configuration says.
    if (has_zeros || module.has("qzeros")) parts.zeros = module.take("qzeros", {"I32"}, kPacked);
    return QuantizedMatrix(std::move(parts));
  };
  return {.usual_format = checked_format(Code::kInt4, group, size), .find = find};
}

}  // namespace vdcores::schemes
