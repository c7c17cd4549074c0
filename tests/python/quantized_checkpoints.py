"""Quantized checkpoints, each with a plain twin that holds its dequantized values in fp32.

compressed-tensors writes its own files, and reads them back. The other schemes' libraries
need a GPU to write, so those files are laid out here, and read by a library wherever one can.
"""

import json
import shutil

import torch
import transformers
from compressed_tensors import BaseCompressor, CompressionFormat, ModelCompressor
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.entrypoints.convert import AutoAWQConverter, ModelOptConverter
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from checkpoints import edit_json, load_model, write_checkpoint

WEIGHTS = "model.safetensors"
PRODUCTS = ("proj.weight", ".w1.weight", ".w2.weight", ".w3.weight")  # the last are Mixtral's experts
FP8 = {"type": "float", "num_bits": 8}
FP8_BLOCKS = FP8 | {"strategy": "block", "block_structure": [128, 128]}
FP4 = {"type": "float", "num_bits": 4}
NVFP4 = FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
MXFP4 = FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}


def int4(group, symmetric=True):
    grouping = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    return {"type": "int", "num_bits": 4, "symmetric": symmetric, **grouping}


def edit_tensors(folder, edit):
    tensors = load_file(folder / WEIGHTS)
    edit(tensors)
    save_file({name: t.contiguous().clone() for name, t in tensors.items()}, folder / WEIGHTS)


def start(root, family="llama", **sizes):
    """Writes the twins, still equal. Neighbouring weights differ in size, so that a wrong scale shows."""
    plain = write_checkpoint(root / "plain", family, **sizes)

    def vary(tensors):
        for name, weight in tensors.items():
            if name.endswith(PRODUCTS) and "vision" not in name:
                rows, cols = weight.shape
                sizes = torch.rand(rows // 8, cols // 16) + 0.4
                weight *= sizes.repeat_interleave(8, 0).repeat_interleave(16, 1)

    edit_tensors(plain, vary)
    return shutil.copytree(plain, root / "quantized"), plain


def blocks_of(weight, rows, cols):
    """[block row, block column, weight], where the last blocks are filled up with zeros."""
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % cols, 0, -weight.shape[0] % rows))
    return padded.unflatten(1, (-1, cols)).unflatten(0, (-1, rows)).transpose(1, 2).flatten(2)


def calibrate(module):
    settings, weight = module.quantization_scheme.weights, module.weight.data
    block = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": settings.block_structure}
    blocks = blocks_of(weight, *block.get(settings.strategy, (1, settings.group_size)))
    overall = None
    if settings.strategy == "tensor_group":
        overall = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(blocks.amin(-1), blocks.amax(-1), settings, overall)
    module.weight_scale.data = scales.reshape(module.weight_scale.shape)
    module.weight_zero_point.data = zeros.reshape(module.weight_zero_point.shape)


def read_with_transformers(folder, plain):
    config = transformers.FineGrainedFP8Config(dequantize=True)
    values = load_model(folder, dtype=torch.float32, quantization_config=config).state_dict()
    edit_tensors(plain, lambda tensors: tensors.update(values))


def read_with_compressed_tensors(folder, plain, schemes):
    """`schemes` has that of each quantized module."""
    stored, values = load_file(folder / WEIGHTS), {}
    for module, scheme in schemes.items():
        parts = {k.removeprefix(f"{module}."): t for k, t in stored.items() if k.startswith(f"{module}.")}
        parts = {k: t.float() if t.dtype in (torch.bfloat16, torch.float16) else t for k, t in parts.items()}
        compressor = BaseCompressor.get_value_from_registry(CompressionFormat(scheme.format).value)
        values[f"{module}.weight"] = compressor.decompress(parts, scheme)["weight"].float()
    edit_tensors(plain, lambda tensors: tensors.update(values))


def write_compressed(root, groups, ignore=("lm_head",), **sizes):
    """`groups` has the settings for each target."""
    folder, plain = start(root, **sizes)
    model = load_model(plain)
    schemes = {f"group_{i}": {"targets": [t], "weights": w} for i, (t, w) in enumerate(groups.items())}
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, ignore=list(ignore)))
    modules = {
        name: module for name, module in model.named_modules() if hasattr(module, "quantization_scheme")
    }
    for module in modules.values():
        calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    read_with_compressed_tensors(folder, plain, {name: m.quantization_scheme for name, m in modules.items()})
    return folder, plain


def rewrite(root, config, quantize, **sizes):
    """`quantize(module, weight)` gives a product's tensors by their last names, and its values."""
    folder, plain = start(root, **sizes)
    values = {}

    def replace(tensors):
        for name in [name for name in tensors if name.endswith(PRODUCTS)]:
            module = name.removesuffix(".weight")
            parts, values[name] = quantize(module, tensors.pop(name).float())
            tensors.update({f"{module}.{last}": part for last, part in parts.items()})

    edit_tensors(folder, replace)
    edit_tensors(plain, lambda tensors: tensors.update(values))
    edit_json(folder / "config.json", quantization_config=config)
    return folder, plain


def spread(by_block, rows, cols, shape):
    return by_block.repeat_interleave(rows, 0).repeat_interleave(cols, 1)[: shape[0], : shape[1]]


def round_to_fp8(weight, block):
    rows, cols = (side or whole for side, whole in zip(block, weight.shape, strict=True))
    scales = blocks_of(weight, rows, cols).abs().amax(-1) / 448
    each = spread(scales, rows, cols, weight.shape)
    codes = (weight / each).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * each


def write_fp8(root, block, is_read_by_transformers=False, **sizes):
    """A side of `block` that is None spans the weight."""

    def quantize(module, weight):
        if module.endswith("1.self_attn.o_proj"):
            return {"weight": weight.bfloat16()}, weight
        codes, scales, values = round_to_fp8(weight, block)
        if all(block):
            return {"weight": codes, "weight_scale_inv": scales}, values
        return {"weight": codes, "weight_scale": scales.squeeze(), "input_scale": torch.ones(())}, values

    config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic" if all(block) else "static",
        "weight_block_size": block if all(block) else None,
        "modules_to_not_convert": ["lm_head", "model.layers.1.self_attn.o_proj"],
    }
    folder, plain = rewrite(root, config, quantize, **sizes)
    if is_read_by_transformers:
        read_with_transformers(folder, plain)
    return folder, plain


def round_to_int4(weight, group, symmetric):
    """Codes, f16 scales and zero points, each with a column for each output; and the values."""
    group = group if group > 0 else weight.shape[1]
    scales = (blocks_of(weight, 1, group).abs().amax(-1) / 7).half()
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(5, 11, scales.shape)
    if not symmetric:
        zeros[::37, 0], zeros[5::41, -1] = 0, 15
    each_scale, each_zero = (spread(x, 1, group, weight.shape) for x in (scales.float(), zeros))
    codes = (weight / each_scale + each_zero).round().clamp(0, 15).long()
    return codes.T, scales.T, zeros.T, (codes - each_zero) * each_scale


def pack_nibbles(codes, order=range(8)):
    """Along the last axis. Nibble i holds the `order[i]`th of eight."""
    eights = codes.unflatten(-1, (-1, 8))
    return sum(eights[..., index] << 4 * place for place, index in enumerate(order)).int()


def write_awq(root, group, **sizes):
    def quantize(module, weight):
        codes, scales, zeros, values = round_to_int4(weight, group, symmetric=False)
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        parts = {
            "qweight": pack_nibbles(codes, order),
            "qzeros": pack_nibbles(zeros, order),
            "scales": scales,
        }
        theirs = AutoAWQConverter().process({f"m.{last}": part.contiguous() for last, part in parts.items()})
        assert torch.equal(unpack_from_int32(theirs["m.weight_packed"], 4, weight.shape), codes.T - 8)
        assert torch.equal(unpack_from_int32(theirs["m.weight_zero_point"], 4, zeros.T.shape, 0), zeros.T - 8)
        return parts, values

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "GEMM"}
    return rewrite(root, config, quantize, dtype=torch.float16, **sizes)


def write_gptq(root, group, symmetric, version="gptq", down_group=None, **sizes):
    def quantize(module, weight):
        size = down_group if down_group and module.endswith("down_proj") else group
        codes, scales, zeros, values = round_to_int4(weight, size, symmetric)
        rows, cols = weight.shape
        parts = {
            "qweight": pack_nibbles(codes.T).T,
            "qzeros": pack_nibbles(zeros) - (0x11111111 if version == "gptq" else 0),
            "scales": scales,
            "g_idx": (torch.arange(cols) // (size if size > 0 else cols)).int(),
            "bias": torch.zeros(rows).half(),
        }
        return parts, values

    config = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": symmetric}
    config |= {"checkpoint_format": version, "desc_act": group < 0}
    if down_group:
        config["dynamic"] = {r"+:.*down_proj": {"group_size": down_group}}
    return rewrite(root, config, quantize, **sizes)


def write_mxfp4(root, **sizes):
    def quantize(module, weight):
        rows, cols = weight.shape
        blocks = torch.randint(256, (rows, cols // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, (rows, cols // 32), dtype=torch.uint8)
        values = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)[0].T
        return {"weight_blocks": blocks, "weight_scales": scales}, values

    return rewrite(root, {"quant_method": "mxfp4"}, quantize, **sizes)


def write_modelopt(root, algorithms, has_own_file=False, **sizes):
    """`algorithms` has one for "self_attn" and one for "mlp". compressed-tensors reads the files."""
    layers = {}

    def quantize(module, weight):
        rows, cols = weight.shape
        layers[module] = {"quant_algo": algorithms[module.split(".")[3]]}
        if layers[module]["quant_algo"] == "NVFP4":
            codes = torch.randint(256, (rows, cols // 2), dtype=torch.uint8)
            scales = (torch.rand(rows, cols // 16) * 400).to(torch.float8_e4m3fn)
            overall = (torch.rand(()) + 1) / 1000 / cols**0.5
            parts = {"weight": codes, "weight_scale": scales, "weight_scale_2": overall}
        elif layers[module]["quant_algo"] == "FP8_PB_WO":
            codes, scales, values = round_to_fp8(weight, (128, 128))
            return {"weight": codes, "weight_scale": scales[:, None, :, None]}, values
        else:
            codes, scales, _ = round_to_fp8(weight, (None, None))
            parts = {"weight": codes, "weight_scale": scales.reshape(())}
        return parts | {"input_scale": torch.ones(())}, weight

    folder, plain = rewrite(root, None, quantize, **sizes)
    config = {"quant_algo": algorithms["mlp"], "exclude_modules": ["lm_head", "model.embed_tokens"]}
    if algorithms["mlp"] != algorithms["self_attn"]:
        config |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    if algorithms["mlp"] != "FP8_PB_WO":
        converted, converter = shutil.copytree(folder, root / "converted"), ModelOptConverter(config)
        edit_tensors(converted, converter.process)
        groups = converter.update_config(None).config_groups.values()
        by_bits = {group.weights.num_bits: group for group in groups}
        schemes = {
            name: by_bits[4 if layer["quant_algo"] == "NVFP4" else 8] for name, layer in layers.items()
        }
        read_with_compressed_tensors(converted, plain, schemes)
    if has_own_file:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": config}))
    else:
        edit_json(folder / "config.json", quantization_config=config | {"quant_method": "modelopt"})
    return folder, plain
