// The files of AutoGPTQ and GPTQModel. All tensors have a column for each output.
#include "checkpoint/quantized/scheme.h"

namespace vdcores::schemes {

Scheme gptq(const JsonValue& config) {
  require_four_bits(config["bits"]);
  const bool is_first_version = one_of(config[config["checkpoint_format"] ? "checkpoint_format" : "format"],
                                       {"gptq", "gptq_v2"}) == "gptq";
  if (config["is_marlin_format"].boolean_or(false))
    config["is_marlin_format"].reject("Marlin's layout cannot be read");
  std::vector<Block> groups = {int4_group(config["group_size"])};
  const bool states_symmetry = static_cast<bool>(config["sym"]);
  bool is_symmetric = config["sym"].boolean_or(true);
  if (const JsonValue overrides = config["dynamic"])
    for (const auto& [pattern, settings] : overrides.members()) {
      if (pattern.starts_with("-:")) continue;  // such modules are not quantized
      require_four_bits(settings["bits"]);
      if (settings["group_size"]) groups.push_back(int4_group(settings["group_size"]));
      is_symmetric = is_symmetric && settings["sym"].boolean_or(true);
    }

  const auto find = [=](Siblings& module) -> std::optional<QuantizedMatrix> {
    using enum Arrangement::Nibbles;
    if (!module.ends_in(".qweight")) return {};
    QuantizedParts parts{Code::kInt4, module.take("qweight", {"I32"}, {kOfRow, true}),
                         module.take_scales("scales", {.is_transposed = true}), groups};
    // The first version takes 1 off each zero point by one subtraction, so a 0 borrows from its neighbour.
    if (!is_symmetric || (!states_symmetry && module.has("qzeros")))
      parts.zeros = module.take(
          "qzeros", {"I32"},
          {.nibbles = kOfColumn, .is_transposed = true, .bias = is_first_version ? 0x11111111U : 0});
    module.pass_over("qzeros");
    QuantizedMatrix matrix(std::move(parts));
    if (module.has("g_idx")) matrix.check_groups(module.take("g_idx", {"I32"}));
    return matrix;
  };
  return {.usual_format = checked_format(Code::kInt4, groups.front(), config), .find = find};
}

}  // namespace vdcores::schemes
