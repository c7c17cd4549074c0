// NVIDIA's Model Optimizer. Its settings are in config.json, or in hf_quant_config.json.
#include "checkpoint/quantized/scheme.h"

namespace vdcores::schemes {
namespace {

constexpr Block kFp8Block{128, 128}, kFp4Group{1, 16};

WeightFormat format_of(const JsonValue& algorithm) {
  const std::string name = one_of(algorithm, {"fp8", "fp8_per_channel_per_token", "fp8_pb_wo",
                                              "fp8_block_scales", "nvfp4", "w4a16_nvfp4"});
  if (name.ends_with("nvfp4")) return checked_format(Code::kE2m1, kFp4Group, algorithm);
  const bool has_blocks = name == "fp8_pb_wo" || name == "fp8_block_scales";
  return checked_format(Code::kE4m3, has_blocks ? kFp8Block : Block{}, algorithm);
}

std::optional<QuantizedMatrix> find(Siblings& module) {
  if (!module.ends_in(".weight") || module.dtype("weight") != "U8") return find_fp8(module, {kFp8Block});
  return QuantizedMatrix({.code = Code::kE2m1,
                          .codes = module.take("weight", {"U8"}, {Arrangement::Nibbles::kOfRow}),
                          .scales = module.take("weight_scale", {"F8_E4M3"}),
                          .blocks = {kFp4Group},
                          .factor = module.take_number("weight_scale_2")});
}

}  // namespace

Scheme modelopt(const JsonValue& config) {
  Scheme scheme{.find = find};
  const JsonValue algorithm = config["quant_algo"], layers = config["quantized_layers"];
  if (!algorithm) return scheme;  // only the KV cache has scales
  if (algorithm.string() != "MIXED_PRECISION") {
    scheme.usual_format = format_of(algorithm);
  } else if (layers) {
    for (const auto& [module, settings] : layers.members())
      scheme.usual_format = format_of(settings.is_string() ? settings : settings["quant_algo"]);
  }
  return scheme;
}

}  // namespace vdcores::schemes
