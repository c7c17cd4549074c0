"""Families with experts against transformers, from each way in which their files are published."""

import functools
import json
import re
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import quantized_checkpoints as published
from checkpoints import (
    Reference,
    edit_json,
    heads,
    load_model,
    random_tokens,
    write_adapter,
    write_checkpoint,
)
from comparisons import check_every_step_shape, check_prefix_reuse, emulated_logits, load
from quantized_checkpoints import edit_tensors
from routing import steer_to_one_expert, untied_reference
from vdcores import InputError, _core, graph
from vdcores.cli import main

LENGTHS = [40, 17, 9, 3, 2, 2, 1, 1]
QWEN = {"num_experts": 12, "num_experts_per_tok": 4, "moe_intermediate_size": 96, "norm_topk_prob": True}
MIXTRAL = {"num_local_experts": 4, "intermediate_size": 128}
GPT_OSS = {"num_local_experts": 8, "intermediate_size": 96, "sliding_window": 21, "swiglu_limit": 1.5}
GPT_OSS |= heads(4, 2, 64)


def plain(family, edit=None, **sizes):
    def write(root):
        write_checkpoint(root, family, **sizes)
        if edit:
            edit_tensors(root, edit)
        return root, root

    return write


def favour_one_expert(tensors):
    for name, bias in tensors.items():
        if name.endswith("router.bias"):
            bias[5] = 30


def write_gpt_oss_mxfp4(root):
    """The twin has what transformers reads from the files."""
    folder, twin = published.start(root, "gpt_oss", **GPT_OSS)
    values = {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            count, cols, rows = tensors.pop(name).shape
            blocks = torch.randint(256, (count, rows, cols // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, (count, rows, cols // 32), dtype=torch.uint8)
            tensors.update({f"{name}_blocks": blocks, f"{name}_scales": scales})
            values[name] = convert_moe_packed_tensors(blocks, scales)

    edit_tensors(folder, quantize)
    edit_tensors(twin, lambda tensors: tensors.update(values))
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder, twin


def stack(folder, to):
    load_model(folder).save_pretrained(to, save_original_format=False)
    return to


def write_stacked_fp8(root):
    sizes = QWEN | {"num_experts": 6, "moe_intermediate_size": 256}
    twin = stack(write_checkpoint(root / "apart", "qwen3_moe", **sizes), root / "plain")
    folder, values = shutil.copytree(twin, root / "quantized"), {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            each = [
                published.round_to_fp8(w.float() * (1 + i % 3), (128, 128))
                for i, w in enumerate(tensors[name])
            ]
            tensors[name], tensors[f"{name}_scale_inv"], values[name] = map(
                torch.stack, zip(*each, strict=True)
            )

    edit_tensors(folder, quantize)
    edit_tensors(twin, lambda tensors: tensors.update(values))
    edit_json(
        folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]}
    )
    return folder, twin


def quantized(write, **options):
    return partial(write, family="qwen3_moe", **QWEN | {"num_experts": 6} | options)


# The writer gives a folder and its plain twin. Beside it is the format that the experts must be held in.
CASES = {
    "qwen3_moe": (plain("qwen3_moe", **QWEN), None),
    "qwen3_moe-dense-first": (
        plain("qwen3_moe", **QWEN | {"norm_topk_prob": False}, mlp_only_layers=[0]),
        None,
    ),
    "mixtral": (plain("mixtral", **MIXTRAL), None),
    "mixtral-awq": (partial(published.write_awq, family="mixtral", group=32, **MIXTRAL), "int4_by_32"),
    "qwen3_moe-one-expert": (
        plain("qwen3_moe", steer_to_one_expert, **QWEN | {"num_experts_per_tok": 1}),
        None,
    ),
    "mixtral-one-expert": (plain("mixtral", steer_to_one_expert, **MIXTRAL, num_experts_per_tok=1), None),
    "gpt_oss": (plain("gpt_oss", **GPT_OSS), None),
    "gpt_oss-one-expert": (plain("gpt_oss", favour_one_expert, **GPT_OSS, num_experts_per_tok=1), None),
    "gpt_oss-mxfp4": (write_gpt_oss_mxfp4, "mxfp4"),
    "fp8-blocks": (quantized(published.write_fp8, block=(128, 128), moe_intermediate_size=160), "fp8_blocks"),
    "fp8-stacked": (write_stacked_fp8, "fp8_blocks"),
    "fp8-tensor": (quantized(published.write_fp8, block=(None, None)), "fp8"),
    "awq": (quantized(published.write_awq, group=32), "int4_by_32"),
    "gptq": (quantized(published.write_gptq, group=128, symmetric=True), "int4"),
    "nvfp4": (quantized(published.write_modelopt, algorithms={"self_attn": "FP8", "mlp": "NVFP4"}), "nvfp4"),
}
QUICK = [
    "qwen3_moe",
    "qwen3_moe-dense-first",
    "qwen3_moe-one-expert",
    "mixtral",
    "mixtral-awq",
    "gpt_oss",
    "gpt_oss-one-expert",
    "gpt_oss-mxfp4",
    "fp8-stacked",
]


def cases(quick):
    return [pytest.param(case, marks=[] if case in quick else pytest.mark.release) for case in CASES]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Gives a case's folder and its logits."""

    @functools.cache
    def write(case):
        folder, twin = CASES[case][0](tmp_path_factory.mktemp(case))
        return folder, untied_reference(twin, LENGTHS)

    return write


@pytest.fixture
def copy_of(written, tmp_path):
    return lambda case: shutil.copytree(written(case)[0], tmp_path / case)


def listing(folder, quantization="none"):
    step = {"contexts": [1], "prefill": 0, "schedule": "", "on_notice": print, "cores": []}
    return _core.inspect_model(str(folder), machine="h100", graph=True, quantization=quantization, **step)


def format_of(text, weight):
    found = re.search(rf"^\S*{re.escape(weight)}: .*format=(\w+)", text, re.MULTILINE)
    return found and found[1]


@pytest.mark.parametrize("case", cases(QUICK))
def test_random_checkpoint(case, device, written):
    folder, reference = written(case)
    assert format_of(listing(folder), "experts.*.down_proj.weight") == CASES[case][1]
    check_every_step_shape(load(folder, device), reference, decoded=26)


@pytest.mark.parametrize("case", cases(["qwen3_moe", "gpt_oss-mxfp4"]))
def test_random_checkpoint_in_the_emulator(case, written):
    folder, reference = written(case)
    for sequences, length, rows in ((1, 2, 1), (3, 2, 1), (1, 23, 13)):
        reference.check(
            emulated_logits(folder, [tokens[:length] for tokens in reference.sequences[:sequences]], rows)
        )


@pytest.mark.parametrize("case", ["qwen3_moe", "mixtral"])
def test_stacked_experts_give_the_same_bits(case, written, tmp_path):
    folder, reference = written(case)
    stacked = stack(folder, tmp_path)
    assert b"mlp.experts.gate_up_proj" in (stacked / published.WEIGHTS).read_bytes()
    got, wanted = (load(each, "cpu").logits(reference.sequences[:1], 40)[0] for each in (stacked, folder))
    assert (got == wanted).all()


def test_a_layer_has_five_operators_and_a_router_keeps_its_bits(written):
    text = listing(written("gpt_oss")[0], "fp8")
    assert len(re.findall(r"^model\.layers\.1\.\S+: rows x", text, re.MULTILINE)) == 5
    assert format_of(text, "experts.*.gate_proj+up_proj.weight") == "fp8"
    assert format_of(text, "router.weight") in (None, "packed12")


@pytest.mark.parametrize("case", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_packed12_keeps_the_tolerance(case, device, written):
    folder, reference = written(case)
    engine = load(folder, device, quantization="packed12")
    for rows in (1, 17):
        reference.check(engine.logits(reference.sequences[:2], rows))


def test_an_adapter_on_attention_and_dense_layers(device, written, copy_of, tmp_path):
    """PEFT would adapt the experts too. So it is given a dense model, and a twin has the merged weights."""
    folder, base = written("qwen3_moe-dense-first")
    dense, twin = write_checkpoint(tmp_path / "dense", "qwen3"), copy_of("qwen3_moe-dense-first")
    adapter = write_adapter(
        tmp_path / "adapter", dense, r=8, target_modules=r".*(self_attn|0\.mlp)\.\w+_proj"
    )
    factors = load_file(adapter / "adapter_model.safetensors")

    def merge(tensors):
        for name in [name for name in factors if "lora_A" in name]:
            weight = name.removeprefix("base_model.model.").replace(".lora_A", "")
            tensors[weight] = (
                tensors[weight] + factors[name.replace("lora_A", "lora_B")].float() @ factors[name].float()
            )

    edit_tensors(twin, merge)
    adapted = untied_reference(twin, LENGTHS[1:2])
    engine = load(folder, device)
    engine.load_adapter("a", str(adapter))
    assert adapted.excess(engine.logits(adapted.sequences, 17)) > 8
    for rows in (1, 33):
        without, with_it = engine.logits([base.sequences[0], *adapted.sequences], rows, ["", "a"])
        base.check([without])
        adapted.check([with_it])


@pytest.fixture(scope="module", params=[("mixtral", MIXTRAL), ("gpt_oss", GPT_OSS)], ids=lambda each: each[0])
def never_tied(request, tmp_path_factory):
    """Every token takes both experts, so that nothing can bring a router near a tie."""
    family, sizes = request.param
    folder = write_checkpoint(
        tmp_path_factory.mktemp(family), family, **sizes | {"num_local_experts": 2}, num_experts_per_tok=2
    )
    return folder


def test_the_other_families_reuse_a_prefix(never_tied, device):
    check_prefix_reuse(never_tied, device)


def test_the_other_families_run_in_fp8(never_tied, device):
    """It has a sixteenth of bf16's precision, and gets as much more."""
    reference, engine = (
        Reference(never_tied, [random_tokens(25, 0)]),
        load(never_tied, device, quantization="fp8"),
    )
    for rows in (1, 33):
        assert 1 < reference.excess(engine.logits(reference.sequences, rows)) < 16


def test_an_adapter_on_the_other_families(never_tied, device, tmp_path):
    folder = never_tied
    adapter = write_adapter(tmp_path / "adapter", folder, r=8, target_modules=r".*self_attn\.\w+_proj")
    sequences = [random_tokens(25, 0)]
    base, adapted = Reference(folder, sequences), Reference(folder, sequences, adapter=adapter)
    assert adapted.excess(base.exact) > 8
    engine = load(folder, device)
    engine.load_adapter("a", str(adapter))
    for rows in (1, 33):
        without, with_it = engine.logits(2 * sequences, rows, ["", "a"])
        base.check([without])
        adapted.check([with_it])


def test_an_adapter_on_experts_is_refused(written, tmp_path):
    folder, _ = written("qwen3_moe")
    adapter = write_adapter(
        tmp_path, folder, r=8, target_modules=["q_proj"], target_parameters=["mlp.experts.down_proj"]
    )
    with pytest.raises(InputError, match="target_parameters"):
        load(folder, "cpu").load_adapter("a", str(adapter))


def test_deterministic_logits_do_not_depend_on_the_steps(device, written):
    folder, reference = written("gpt_oss-mxfp4")
    engine = load(folder, device, deterministic=True)
    assert (engine.logits(reference.sequences[:1], 40)[0] == engine.logits(reference.sequences, 3)[0]).all()


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 13}, "must choose 1 to 12 experts, not 13"),
        ("qwen3_moe", {"moe_intermediate_size": 100}, "multiples of 16"),
        ("qwen3_moe", {"hidden_act": "gelu"}, "must be silu or gelu_tanh"),
        ("mixtral", {"num_local_experts": 3}, r"gate.weight has shape \[4, 128\].*\[3, 128\]"),
        ("gpt_oss", {"num_local_experts": 16}, r"router.\w+ has shape \[8.*\[16"),
        ("gpt_oss", {"intermediate_size": 64}, r"experts.down_proj has shape \[8, 96, 128\]"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(case, changes, message, copy_of):
    folder = copy_of(case)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        load(folder, "cpu")


def test_a_missing_expert_is_named(copy_of):
    folder = copy_of("qwen3_moe")
    edit_tensors(folder, lambda tensors: tensors.pop("model.layers.1.mlp.experts.7.up_proj.weight"))
    with pytest.raises(InputError, match=r"has no tensor model\.layers\.1\.mlp\.experts\.7\.up_proj"):
        load(folder, "cpu")


def test_the_router_has_cores_of_its_own_and_the_residual_stays_local(written):
    step = {"contexts": [1], "prefill": 0, "schedule": "", "on_notice": print, "graph": False}

    def tasks_of(*cores):
        folder = str(written("qwen3_moe")[0])
        text = _core.inspect_model(folder, machine="h100", quantization="none", cores=list(cores), **step)
        return text, set(re.findall(r"^ +\d+ \S+ model\.layers\.1\.(\S+)$", text, re.MULTILINE))

    (_, first), (text, last) = tasks_of(0), tasks_of(131)
    assert "mlp.gate" in first - last
    assert {"self_attn.o_proj", "mlp.experts"} <= last - first
    assert "local  model.layers.1.self_attn.o_proj" in text


def test_the_graph_api_has_the_operator(device):
    torch.manual_seed(0)
    x, logits = torch.randn(5, 32), torch.randn(5, 4)
    gate, up, down = torch.randn(4, 48, 32) / 6, torch.randn(4, 48, 32) / 6, torch.randn(4, 32, 48) / 7
    g = graph.Graph()
    weights = [g.weight(name, w.flatten(0, 1)) for name, w in {"gate": gate, "up": up, "down": down}.items()]
    g.output("y", graph.experts(g.input("x", (-1, 32)), g.input("logits", (-1, 4)), *weights, chosen=2))
    y = g.compile(graph.Device(device))(x=x.to(device), logits=logits.to(device))["y"]

    best = logits.topk(2)
    shares = torch.zeros(5, 4).scatter(1, best.indices, best.values.softmax(1))
    each = (torch.nn.functional.silu(x @ gate.mT) * (x @ up.mT)) @ down.mT
    np.testing.assert_allclose(
        torch.from_dlpack(y).cpu(), torch.einsum("re,erc->rc", shares, each), atol=0.03
    )


def test_the_benchmark_counts_the_experts_that_were_chosen(written, capfd):
    """All tokens take the same one, so a batch reads no more of them than a single token does."""
    folder, _ = written("gpt_oss-one-expert")
    assert (
        main(["bench", "--model", str(folder), "--batch", "1,8", "--context", "4", "--steps", "2", "--json"])
        == 0
    )
    one, eight = map(json.loads, capfd.readouterr().out.splitlines())
    assert one["distinct_experts"] == eight["distinct_experts"] == 1
    assert eight["uniform_experts"] == pytest.approx(8 * (1 - (7 / 8) ** 8))
    assert eight["bytes_per_step"] - one["bytes_per_step"] < 2 * 3 * 128 * 96 * 2
