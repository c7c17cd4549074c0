"""A quantized checkpoint gives the logits of its dequantized values, or is refused by name."""

import functools
import json
import re
import shutil
from functools import partial

import pytest
import torch

import quantized_checkpoints as published
from checkpoints import Reference, edit_json, heads, random_tokens, write_adapter, write_checkpoint
from comparisons import check_every_step_shape, emulated_logits, load
from quantized_checkpoints import FP8, FP8_BLOCKS, MXFP4, NVFP4, WEIGHTS, edit_tensors, int4
from vdcores import InputError, _core

SEQUENCES = [random_tokens(length, length, 509) for length in (70, 17, 16, 9, 3, 2, 2, 2)]
# No side is a multiple of a block's 128.
AWKWARD = {"hidden_size": 192, "intermediate_size": 352, **heads(3, 1, 32)}
EVEN = {"hidden_size": 256, "intermediate_size": 384, **heads(4, 2, 64)}
# Q, K and V differ, and so do the gate and its partner. In the second layer V is not quantized.
MIXED = {
    "re:.*q_proj": FP8 | {"strategy": "channel"},
    "re:.*k_proj": int4(32, symmetric=False),
    "re:.*0.self_attn.v_proj": NVFP4,
    "re:.*o_proj": FP8_BLOCKS,
    "re:.*gate_proj": MXFP4,
    "re:.*up_proj": int4(128),
    "re:.*down_proj": int4(64),
}


def compressed(settings, **options):
    return partial(published.write_compressed, groups={"Linear": settings}, **AWKWARD | options)


def modelopt(attention, mlp, **options):
    return partial(published.write_modelopt, algorithms={"self_attn": attention, "mlp": mlp}, **options)


# The writer, and the formats that the weights must be held in.
CASES = {
    "fp8-tensor": (partial(published.write_fp8, block=(None, None), **AWKWARD), "fp8"),
    "fp8-channel": (partial(published.write_fp8, block=(1, None), family="qwen2", **AWKWARD), "fp8"),
    "fp8-blocks": (
        partial(published.write_fp8, block=(128, 128), is_read_by_transformers=True, family="qwen3", **EVEN),
        "fp8_blocks",
    ),
    "fp8-partial-blocks": (partial(published.write_fp8, block=(128, 128), **AWKWARD), "fp8_blocks"),
    "compressed-fp8-tensor": (compressed(FP8 | {"strategy": "tensor"}, tie_word_embeddings=True), "fp8"),
    "compressed-int4-head": (compressed(int4(32, symmetric=False), ignore=()), "int4_by_32"),
    "compressed-int4-rows": (compressed(int4(None, symmetric=False), dtype=torch.float16), "int4"),
    "compressed-nvfp4": (compressed(NVFP4, intermediate_size=336), "nvfp4"),
    "compressed-mxfp4": (compressed(MXFP4), "mxfp4"),
    "compressed-mixed": (
        partial(published.write_compressed, groups=MIXED, **EVEN | {"intermediate_size": 320}),
        "fp8 fp8_blocks int4 int4_by_32 mxfp4 nvfp4",
    ),
    "compressed-embeddings": (
        partial(published.write_compressed, groups={"Embedding": int4(64), "Linear": int4(128)}, **EVEN),
        "int4",
    ),
    "awq-128": (partial(published.write_awq, group=128, family="qwen2", **EVEN), "int4"),
    "awq-32": (partial(published.write_awq, group=32, **AWKWARD), "int4_by_32"),
    "gptq-partial-groups": (partial(published.write_gptq, group=128, symmetric=True, **AWKWARD), "int4"),
    "gptq-zeros": (
        partial(published.write_gptq, group=64, symmetric=False, down_group=128, **AWKWARD),
        "int4 int4_by_32",
    ),
    "gptq-v2-rows": (partial(published.write_gptq, group=-1, symmetric=False, version="gptq_v2"), "int4"),
    "mxfp4": (partial(published.write_mxfp4, **AWKWARD), "mxfp4"),
    "modelopt-nvfp4": (modelopt("NVFP4", "NVFP4", has_own_file=True, **AWKWARD), "nvfp4"),
    "modelopt-mixed": (modelopt("FP8", "NVFP4"), "fp8 nvfp4"),
    "modelopt-blocks": (modelopt("FP8_PB_WO", "FP8_PB_WO", **EVEN), "fp8_blocks"),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Gives a case's folder, its plain twin, and the twin's logits."""

    @functools.cache
    def write(case):
        folder, plain = CASES[case][0](tmp_path_factory.mktemp(case))
        return folder, plain, Reference(plain, SEQUENCES)

    return write


@pytest.fixture
def copy_of(written, tmp_path):
    return lambda case: shutil.copytree(written(case)[0], tmp_path / case)


def formats_in(folder, quantization="none"):
    step = {"contexts": [1], "prefill": 0, "schedule": "", "on_notice": print, "cores": []}
    text = _core.inspect_model(str(folder), machine="h100", graph=True, quantization=quantization, **step)
    return " ".join(sorted(set(re.findall(r"format=(\w+)", text))))


@pytest.mark.parametrize("case", CASES)
def test_scheme(case, device, written):
    folder, _, reference = written(case)
    assert formats_in(folder) == CASES[case][1]
    check_every_step_shape(load(folder, device), reference, decoded=12)


@pytest.mark.parametrize("case", CASES)
def test_scheme_in_the_emulator(case, written):
    folder, _, reference = written(case)
    reference.check(emulated_logits(folder, [SEQUENCES[0][:8]], 8))


@pytest.mark.parametrize("rows", [1, 16])
def test_every_format_in_other_steps_of_the_emulator(rows, written):
    folder, _, reference = written("compressed-mixed")
    reference.check(emulated_logits(folder, [SEQUENCES[0][: max(rows, 4)]], rows))


def test_the_tolerance_catches_weights_that_were_not_quantized(written, tmp_path):
    _, unquantized = published.start(tmp_path, **AWKWARD)
    assert written("fp8-tensor")[2].excess(Reference(unquantized, SEQUENCES).exact) > 4


def test_weights_of_several_pieces(device, tmp_path):
    """The loader cuts a weight at rows that begin no block of scales, and no run of the gate."""
    sizes = {"hidden_size": 1296, "intermediate_size": 1680, "num_hidden_layers": 1, **heads(3, 1, 32)}
    for name, write in (
        ("awq", partial(published.write_awq, group=128)),
        ("fp8", CASES["fp8-partial-blocks"][0]),
    ):
        folder, plain = write(tmp_path / name, **sizes)
        reference = Reference(plain, SEQUENCES[3:4])
        reference.check(load(folder, device).logits(reference.sequences, 9))


@pytest.mark.parametrize("case", ["compressed-mixed", "awq-32"])
def test_an_adapter_on_a_quantized_base(case, device, written, tmp_path):
    folder, plain, base = written(case)
    adapter = write_adapter(tmp_path, plain, r=8)
    adapted = Reference(plain, SEQUENCES[1:2], adapter=adapter)
    assert adapted.excess(base.exact[1:2]) > 8
    engine = load(folder, device)
    engine.load_adapter("a", str(adapter))
    for rows in (1, 17):
        without, with_it = engine.logits(SEQUENCES[:2], rows, ["", "a"])
        base.check([without])
        adapted.check([with_it])


@pytest.fixture
def with_outliers(tmp_path):
    """One input is always zero, so a huge weight for it changes no logit, but for the rest of its row."""

    def add_outliers(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][5] = 0
        tensors["model.layers.1.mlp.down_proj.weight"][:, 5] = 2.0**24

    edit_tensors(write_checkpoint(tmp_path, "llama", tie_word_embeddings=True), add_outliers)
    return tmp_path


def test_packed12_leaves_a_weight_in_bf16_that_it_would_change(device, with_outliers):
    notices = []
    engine = load(with_outliers, device, quantization="packed12", on_notice=notices.append)
    assert sum("Keeping model.layers.1.mlp.down_proj.weight in bf16" in text for text in notices) == 1
    check_every_step_shape(engine, Reference(with_outliers, SEQUENCES), decoded=12)


def test_programs_that_were_built_during_the_load_are_replaced_when_a_weight_stays_in_bf16(with_outliers):
    tokens = [SEQUENCES[0][:8]]
    Reference(with_outliers, tokens).check(emulated_logits(with_outliers, tokens, 8))


@pytest.mark.parametrize(
    ("case", "accepted", "refused"),
    [
        ("awq-32", ["awq", "awq_marlin", "int4"], ["gptq", "fp8"]),
        ("gptq-zeros", ["gptq", "gptq_marlin"], ["awq", "mxfp4"]),
        ("compressed-fp8-tensor", ["compressed-tensors", "fp8"], ["modelopt", "int4"]),
        ("modelopt-nvfp4", ["modelopt", "modelopt_fp4", "nvfp4"], ["compressed-tensors"]),
    ],
)
def test_the_option_may_name_what_the_checkpoint_is(case, accepted, refused, written):
    folder, plain, _ = written(case)
    for option in accepted:
        assert formats_in(folder, option) == f"{CASES[case][1]} packed12"  # the head's, as by default
    for option in refused:
        with pytest.raises(InputError, match=f"'{option}', but the checkpoint is in {accepted[0]} already"):
            formats_in(folder, option)
    with pytest.raises(InputError, match="needs a checkpoint that has been quantized so"):
        formats_in(plain, accepted[0])
    for option in ("auto", "packed12"):
        assert formats_in(folder, option) == f"{CASES[case][1]} packed12"


def test_scales_in_f32_are_not_said_to_be_rounded(written):
    notices = []
    load(written("fp8-blocks")[0], "cpu", on_notice=notices.append)
    assert not [text for text in notices if "converting" in text]


def with_weights(**settings):
    groups = {"group_0": {"targets": ["Linear"], "weights": settings}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"quant_method": "bitsandbytes"},
            'quant_method is "bitsandbytes", but the supported methods are awq',
        ),
        ({"load_in_4bit": True}, "quant_method is missing"),
        ({"quant_method": "awq", "version": "gemv"}, 'version is "gemv"'),
        ({"quant_method": "awq", "group_size": 16}, "group_size is 16"),
        ({"quant_method": "gptq", "bits": 8}, "bits is 8"),
        ({"quant_method": "gptq", "dynamic": {"+:.*": {"bits": 3}}}, "bits is 3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, 'checkpoint_format is "marlin"'),
        ({"quant_method": "fp8", "fmt": "e5m2"}, 'fmt is "e5m2"'),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, r"weight_block_size\[1\] is 32"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, 'quant_algo is "W4A8_AWQ"'),
        (with_weights(type="int", num_bits=8), "num_bits is 8"),
        (with_weights(**FP8, strategy="group", group_size=32), "group_size is 32"),
        (with_weights(**int4(128), actorder="group"), 'actorder is "group"'),
        (with_weights(**int4(128)) | {"format": "marlin-24"}, 'format is "marlin-24"'),
        (with_weights(**int4(128)) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (
            with_weights(**int4(128))
            | {"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}},
            "transforms of activations",
        ),
    ],
)
def test_other_schemes_are_refused_before_the_weights_are_opened(config, message, written, tmp_path):
    shutil.copy(written("awq-32")[0] / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(InputError, match=f"config.json: quantization_config.*{message}"):
        load(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("case", "change"), [("gptq-zeros", {"sym": None}), ("awq-32", {"zero_point": False})]
)
def test_stored_zero_points_count_where_the_configuration_does_not_ask_for_them(
    case, change, written, copy_of
):
    folder = copy_of(case)
    stated = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=stated | change)
    written(case)[2].check(load(folder, "cpu").logits(SEQUENCES[:1], 70))


def test_quantized_tensors_without_their_configuration_are_refused(copy_of):
    folder = copy_of("gptq-zeros")
    edit_json(folder / "config.json", quantization_config=None)
    with pytest.raises(
        InputError, match=r"qweight is quantized, but config\.json has no quantization_config"
    ):
        load(folder, "cpu")


def test_mlx_files_are_refused(copy_of):
    folder = copy_of("awq-32")
    edit_json(folder / "config.json", quantization={"bits": 4})
    with pytest.raises(InputError, match="MLX"):
        load(folder, "cpu")


@pytest.mark.parametrize(
    ("case", "tensor", "change", "message"),
    [
        ("gptq-zeros", "g_idx", lambda t: t.flip(0), "g_idx shuffles the columns"),
        ("gptq-zeros", "bias", lambda t: t + 1, "bias, which the model .* does not use"),
        ("gptq-zeros", "qzeros", lambda t: t[:, 1:], "qzeros has shape .* a zero point for each scale"),
        ("awq-32", "scales", lambda t: t[::2], "scales has shape .* fits no group size"),
        ("awq-32", "scales", lambda t: t / 0, "scales holds a number that is not finite"),
        ("awq-32", "qweight", lambda t: t.long(), "qweight has type I64"),
        ("awq-32", "qweight", lambda t: t[8:], "qweight holds a weight of 352 x 184, but the model needs"),
        ("compressed-int4-rows", "weight_zero_point", None, "has no tensor .*weight_zero_point"),
        ("compressed-nvfp4", "weight_global_scale", lambda t: t * 0, "weight_global_scale is zero"),
        ("fp8-tensor", "weight_scale", None, "has no tensor .*weight_scale"),
        ("fp8-tensor", "weight", lambda t: t.bfloat16(), "weight_scale, which the model .* does not use"),
        ("fp8-tensor", "weight", lambda t: torch.full_like(t, torch.nan), "weight holds a NaN"),
    ],
)
def test_tensors_that_disagree_are_refused(case, tensor, change, message, copy_of):
    def damage(tensors):
        name = f"model.layers.1.mlp.up_proj.{tensor}"
        stored = tensors.pop(name)
        if change:
            tensors[name] = change(stored)

    folder = copy_of(case)
    edit_tensors(folder, damage)
    with pytest.raises(InputError, match=message):
        load(folder, "cpu")


@pytest.mark.parametrize("case", ["awq-32", "fp8-blocks", "compressed-nvfp4", "modelopt-nvfp4"])
def test_a_model_can_be_inspected_before_its_weights_have_come(case, copy_of):
    folder = copy_of(case)
    shard = (folder / WEIGHTS).rename(folder / "model-1.safetensors")
    shards = {"model.norm.weight": shard.name, "lm_head.weight": "model-2.safetensors"}
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": shards}))
    assert formats_in(folder) == CASES[case][1]
    shard.write_bytes(shard.read_bytes()[:20000])
    assert formats_in(folder) == CASES[case][1]
    shard.unlink()
    assert formats_in(folder) == CASES[case][1]
    with pytest.raises(InputError, match="shard is missing"):
        load(folder, "cpu")
