// The compressed-tensors format, which llm-compressor writes.
#include <map>

#include "checkpoint/quantized/scheme.h"

namespace vdcores::schemes {
namespace {

using enum Arrangement::Nibbles;

/// What the configuration's groups have among them.
struct Allowed {
  std::map<Code, std::vector<Block>> blocks = {{Code::kE4m3, {}}, {Code::kInt4, {}}, {Code::kE2m1, {}}};
  bool has_symmetric_integers = false;
};

std::vector<std::pair<std::string, JsonValue>> members_or_none(const JsonValue& object) {
  return object ? object.members() : std::vector<std::pair<std::string, JsonValue>>{};
}

void check_layout(const JsonValue& format) {
  one_of(format, {"float-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized",
                  "mxfp4-pack-quantized", "mixed-precision"});
}

/// A rotation that has been folded into the weights needs nothing of us.
void refuse_transforms_of_activations(const JsonValue& transforms) {
  for (const auto& [name, group] : members_or_none(transforms["config_groups"]))
    for (const JsonValue& use : group["apply"].items())
      if (!use["location"].string().starts_with("weight_"))
        use["location"].reject("transforms of activations are not supported");
}

WeightFormat allow(const JsonValue& weights, Allowed& allowed) {
  const bool is_integer = one_of(weights["type"], {"int", "float"}) == "int";
  const JsonValue bits = weights["num_bits"], size = weights["group_size"], order = weights["actorder"];
  if (is_integer) require_four_bits(bits);
  if (bits.number() != 4 && bits.number() != 8) bits.reject("float weights must have 4 or 8 bits");
  const Code code = is_integer ? Code::kInt4 : bits.number() == 4 ? Code::kE2m1 : Code::kE4m3;

  const bool is_symmetric = weights["symmetric"].boolean_or(true);
  if (!is_integer && !is_symmetric) weights["symmetric"].reject("float weights must be symmetric");
  allowed.has_symmetric_integers |= is_integer && is_symmetric;
  if (order.is_string() ? order.string() == "group" || order.string() == "dynamic" : order.boolean_or(false))
    order.reject("columns that are shuffled among the groups are not supported");

  const std::string strategy =
      one_of(weights["strategy"], {"tensor", "channel", "group", "tensor_group", "block"});
  const int64_t group = size ? size.integer(-1, Block::kAll) : 0;
  const Block block = strategy == "block"                    ? fp8_block(weights["block_structure"])
                      : group > 0                            ? Block{1, group}
                      : strategy == "channel" || group == -1 ? Block{}
                                                             : Block{Block::kAll, Block::kAll};
  allowed.blocks[code].push_back(block);
  return checked_format(code, block, size);
}

QuantizedMatrix fp4_matrix(Siblings& module) {
  const StoredTable codes = module.take("weight_packed", {"U8"}, {kOfRow});
  if (module.dtype("weight_scale") != "F8_E4M3")
    return QuantizedMatrix({Code::kE2m1, codes, module.take("weight_scale", {"U8", "F8_E8M0"}), {{1, 32}}});
  return QuantizedMatrix({.code = Code::kE2m1,
                          .codes = codes,
                          .scales = module.take("weight_scale", {"F8_E4M3"}),
                          .blocks = {{1, 16}},
                          .factor = 1 / module.take_number("weight_global_scale")});
}

// Codes and packed zero points are stored as 8 more than they are. Older files have plain zero points.
QuantizedMatrix int4_matrix(Siblings& module, const Allowed& allowed) {
  QuantizedParts parts{Code::kInt4, module.take("weight_packed", {"I32"}, {kOfRow}),
                       module.take_scales("weight_scale"), allowed.blocks.at(Code::kInt4)};
  if (module.dtype("weight_zero_point") == "I8") {
    parts.zeros = module.take("weight_zero_point", {"I8"}, {.bias = 8});
  } else if (module.has("weight_zero_point") || !allowed.has_symmetric_integers) {
    parts.zeros = module.take("weight_zero_point", {"I32"}, {kOfColumn});
  }
  QuantizedMatrix matrix(std::move(parts));
  if (module.has("weight_g_idx")) matrix.check_groups(module.take("weight_g_idx", {"I32"}));
  return matrix;
}

}  // namespace

Scheme compressed_tensors(const JsonValue& config) {
  one_of(config["sparsity_config"]["format"], {"dense"});
  refuse_transforms_of_activations(config["transform_config"]);
  Scheme scheme;
  Allowed allowed;
  for (const auto& [name, group] : members_or_none(config["config_groups"])) {
    if (!group["weights"]) continue;
    const WeightFormat format = allow(group["weights"], allowed);
    check_layout(group["format"] ? group["format"] : config["format"]);
    if (scheme.usual_format == WeightFormat::kBf16) scheme.usual_format = format;
  }
  scheme.find = [=](Siblings& module) {
    std::optional<QuantizedMatrix> matrix =
        !module.ends_in(".weight_packed")       ? find_fp8(module, allowed.blocks.at(Code::kE4m3))
        : module.dtype("weight_packed") == "U8" ? fp4_matrix(module)
                                                : int4_matrix(module, allowed);
    // Some versions store zero points for symmetric weights too.
    for (const char* ending : {"weight_shape", "weight_zero_point"}) module.pass_over(ending);
    return matrix;
  };
  return scheme;
}

}  // namespace vdcores::schemes
