// `quant_method: fp8`, as DeepSeek, Qwen and transformers write it.
#include "checkpoint/quantized/scheme.h"

namespace vdcores::schemes {

namespace {

/// The experts of one tensor are read as one matrix, so no block may reach from one into the next.
QuantizedMatrix fp8_stack(Siblings& stack, std::vector<Block> blocks) {
  const int64_t rows = greater<int64_t>(stack.shape("")[1], 1);
  std::erase_if(blocks, [&](Block block) { return rows % block.rows != 0; });
  blocks.insert(blocks.begin(), {{rows, Block::kAll}, {1, Block::kAll}});
  for (const char* ending : {"_activation_scale", "_input_scale"}) stack.pass_over(ending);
  return QuantizedMatrix({Code::kE4m3, stack.take("", {"F8_E4M3"}),
                          stack.take_scales(stack.has("_scale_inv") ? "_scale_inv" : "_scale"),
                          std::move(blocks)});
}

}  // namespace

std::optional<QuantizedMatrix> find_fp8(Siblings& module, std::vector<Block> blocks) {
  if (module.ends_in("") && module.dtype("") == "F8_E4M3" && module.shape("").size() == 3)
    return fp8_stack(module, std::move(blocks));
  if (!module.ends_in(".weight") || module.dtype("weight") != "F8_E4M3") return {};
  blocks.insert(blocks.begin(), {{Block::kAll, Block::kAll}, {1, Block::kAll}});
  // Despite its name, the "inverse" multiplies too. ModelOpt puts an extent of 1 after each of a block's.
  return QuantizedMatrix(
      {Code::kE4m3, module.take("weight", {"F8_E4M3"}),
       module.take_scales(module.has("weight_scale_inv") ? "weight_scale_inv" : "weight_scale",
                          {.row_extents = 2}),
       std::move(blocks)});
}

Scheme fp8(const JsonValue& config) {
  one_of(config["fmt"], {"e4m3"});
  const JsonValue size = config["weight_block_size"];
  // Where the key is left out, transformers assumes blocks, and vLLM one scale.
  const Block block = size ? fp8_block(size) : Block{128, 128};
  return {.usual_format = checked_format(Code::kE4m3, size ? block : Block{}, size),
          .find = [=](Siblings& module) { return find_fp8(module, {block}); }};
}

}  // namespace vdcores::schemes
