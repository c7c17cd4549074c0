"""Qwen3.5, whose layers are mostly Gated DeltaNet, against transformers."""

import functools
import json
import re
import shutil

import numpy as np
import pytest
import torch

import quantized_checkpoints as published
from checkpoints import (
    edit_json,
    heads,
    make_tokenizer,
    random_tokens,
    reference_logits,
    rope,
    write_adapter,
    write_checkpoint,
)
from comparisons import check_against_solo, check_every_step_shape, emulated_logits, greedy, load
from conditioning import steady_reference
from routing import steer_to_one_expert
from vdcores import LLM, InputError, SamplingParams, _core, graph
from vdcores.cli import main

LENGTHS = [70, 33, 17, 16, 15, 9, 2, 1]
SEQUENCES = [random_tokens(length, length) for length in LENGTHS]
RECURRENT, FULL = "linear_attention", "full_attention"


def delta_heads(keys, values, key_dim, value_dim):
    names = ["num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim"]
    return {
        f"linear_{name}": size for name, size in zip(names, (keys, values, key_dim, value_dim), strict=True)
    }


def layers(*types):
    return {"num_hidden_layers": len(types), "layer_types": list(types)}


QUARTER = {"partial_rotary_factor": 0.25, "mrope_interleaved": True}
USUAL = layers(RECURRENT, FULL) | heads(2, 1, 256) | rope("default", mrope_section=[11, 11, 10], **QUARTER)
USUAL |= delta_heads(1, 2, 128, 128)
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=256, mrope_section=[3, 3, 2], **QUARTER)
ODD = {"linear_conv_kernel_dim": 3, "attention_bias": True, "tie_word_embeddings": True} | YARN
SMALL = layers(RECURRENT, FULL) | heads(2, 1, 64) | rope("default", mrope_section=[3, 3, 2], **QUARTER)
SMALL |= delta_heads(4, 8, 16, 16)
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 4, "moe_intermediate_size": 96}
EXPERTS |= {"shared_expert_intermediate_size": 64}
CASES = {
    "seeing": ("qwen3_5_text", USUAL | {"seeing": "qwen3_5"}),
    "text": ("qwen3_5_text", SMALL | ODD | layers(RECURRENT, FULL, RECURRENT) | delta_heads(4, 8, 48, 32)),
    "experts": ("qwen3_5_moe_text", SMALL | EXPERTS | {"seeing": "qwen3_5_moe"}),
    "all-experts": ("qwen3_5_moe_text", SMALL | EXPERTS | {"num_experts": 4}),  # so none is tied
    "one-expert": ("qwen3_5_moe_text", SMALL | EXPERTS | {"num_experts_per_tok": 1}),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Gives a case's folder and its logits."""

    @functools.cache
    def write(case):
        family, options = CASES[case]
        folder = write_checkpoint(tmp_path_factory.mktemp(case), family, **options)
        if case == "one-expert":
            published.edit_tensors(folder, steer_to_one_expert)
        make_tokenizer().save(str(folder / "tokenizer.json"))
        return folder, steady_reference(folder, LENGTHS)

    return write


@pytest.fixture
def copy_of(written, tmp_path):
    return lambda case: shutil.copytree(written(case)[0], tmp_path / case)


def listing(model, quantization="none"):
    step = {"contexts": [1], "prefill": 0, "schedule": "", "on_notice": print, "cores": []}
    return _core.inspect_model(str(model), machine="h100", graph=True, quantization=quantization, **step)


@pytest.mark.parametrize("case", ["seeing", "text", "experts", "one-expert"])
def test_random_checkpoint(case, device, written):
    folder, reference = written(case)
    check_every_step_shape(load(folder, device), reference, decoded=40)


@pytest.mark.parametrize("case", ["seeing", "experts"])
@pytest.mark.parametrize(
    ("lengths", "rows"), [([5], 1), ([18, 13], 8), pytest.param([45], 40, marks=pytest.mark.release)]
)
def test_random_checkpoint_in_the_emulator(case, lengths, rows, written):
    """40 rows take the chunked form."""
    folder, reference = written(case)
    sequences = [tokens[:length] for tokens, length in zip(reference.sequences, lengths, strict=False)]
    reference.check(emulated_logits(folder, sequences, rows))


def test_layers_have_few_operators_and_fp8_spares_the_gates():
    text = listing("qwen3.8-27b", "fp8")
    for layer, count in ((2, 6), (3, 5)):
        assert len(set(re.findall(rf"^model\.layers\.{layer}\.(\S+): rows x", text, re.MULTILINE))) == count
    weights = dict(re.findall(r"^model\.layers\.2\.linear_attn\.(\S+)\.weight: (.*)", text, re.MULTILINE))
    assert "fp8" in weights["in_proj_qkv+in_proj_z"] and "fp8" not in weights["in_proj_b+in_proj_a"]


@pytest.mark.parametrize("case", ["seeing", "text", "all-experts"])
def test_an_adapter(case, device, written, tmp_path):
    folder, base = written(case)
    modules = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj", "in_proj_qkv", "in_proj_z", "out_proj"]
    beside_experts = r".*(self_attn|shared_expert)\.\w+_proj|.*linear_attn\.(in_proj_qkv|out_proj)"
    targets = {"seeing": modules, "text": "all-linear", "all-experts": beside_experts}[case]
    adapter = write_adapter(tmp_path, folder, r=8, target_modules=targets)
    adapted = steady_reference(folder, LENGTHS[1:2], adapter)
    assert adapted.excess(reference_logits(folder, adapted.sequences, torch.float32)) > 8
    engine = load(folder, device)
    engine.load_adapter("a", str(adapter))
    for rows in (1, 33):
        without, with_it = engine.logits(base.sequences[:1] + adapted.sequences, rows, ["", "a"])
        base.check([without])
        adapted.check([with_it])


@pytest.mark.parametrize("case", ["seeing", "all-experts"])
def test_fewer_bits(case, device, written):
    """packed12 keeps the tolerance. fp8 has a sixteenth of bf16's precision, and gets as much more."""
    folder, reference = written(case)
    sequences = reference.sequences[:2]
    for rows in (1, 33):
        reference.check(load(folder, device, quantization="packed12").logits(sequences, rows))
        for option in ("quantization", "kv_cache_dtype"):
            logits = load(folder, device, **{option: "fp8"}).logits(sequences, rows)
            assert reference.excess(logits) < 16


@pytest.mark.parametrize(
    ("settings", "ignore"),
    [
        (published.FP8_BLOCKS, ["re:.*in_proj_[ab]$"]),
        (published.int4(32, symmetric=False), []),
        (published.NVFP4, ["re:.*in_proj_(qkv|a)$"]),
        (published.MXFP4, []),
    ],
    ids=["fp8", "int4", "nvfp4", "mxfp4"],
)
def test_a_quantized_checkpoint(settings, ignore, device, tmp_path):
    """With nvfp4, products that would merge differ in their formats."""
    folder, plain = published.write_compressed(
        tmp_path, {"Linear": settings}, ["lm_head", *ignore], family="qwen3_5_text", **USUAL
    )
    assert "format=" in listing(folder, "auto")
    engine, reference = load(folder, device), steady_reference(plain, LENGTHS[1:3])
    for rows in (1, 33):
        reference.check(engine.logits(reference.sequences, rows))


def test_experts_in_fp8_blocks(device, tmp_path):
    sizes = SMALL | EXPERTS | {"moe_intermediate_size": 160}
    folder, plain = published.write_fp8(tmp_path, (128, 128), family="qwen3_5_moe_text", **sizes)
    assert re.search(r"mlp\.experts\..*fp8_blocks", listing(folder, "auto"))
    engine, reference = load(folder, device), steady_reference(plain, LENGTHS[1:3])
    for rows in (1, 33):
        reference.check(engine.logits(reference.sequences, rows))


@pytest.mark.parametrize("case", ["seeing", "experts"])
def test_deterministic_logits_do_not_depend_on_the_steps(case, device, written):
    engine = load(written(case)[0], device, deterministic=True)
    assert (engine.logits(SEQUENCES[:1], 70)[0] == engine.logits(SEQUENCES[:3], 3)[0]).all()


def test_the_benchmark_counts_no_experts_of_a_prompt(written, capfd):
    folder = written("experts")[0]
    assert main(["bench", "--model", str(folder), "--context", "64", "--steps", "2", "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert result["distinct_experts"] == pytest.approx(result["uniform_experts"])


def delta_graph(device, weights, state_use=lambda state: None):
    g = graph.Graph()
    columns = graph.delta_rule_state_cols(value_heads=2, key_dim=16)
    state = g.state("state", torch.zeros(3, columns, device=device))
    inputs = graph.split(g.input("x", (None, 164)), [96, 64, 2, 2])
    named = {name: g.weight(name, weight) for name, weight in weights.items()}
    g.output("y", graph.delta_rule(*inputs, state, **named, key_heads=1, key_dim=16))
    state_use(state)
    return g.compile(graph.Device(device))


def delta_definition(x, taps, a_log, dt_bias, gain):
    functional = torch.nn.functional
    qkv, z, b, a = x.split([96, 64, 2, 2], 1)
    convolved = functional.silu(functional.conv1d(functional.pad(qkv.T, (3, 0)), taps[:, None], groups=96).T)
    q, k, v = convolved.split([16, 16, 64], 1)
    q, k, matrices, rows = functional.normalize(q) / 4, functional.normalize(k), torch.zeros(2, 32, 16), []
    for t in range(len(x)):
        matrices = matrices * torch.exp(-a_log.exp() * functional.softplus(a[t] + dt_bias))[:, None, None]
        change = b[t].sigmoid()[:, None] * (v[t].view(2, 32) - matrices @ k[t])
        matrices = matrices + change[..., None] * k[t]
        rows.append(functional.rms_norm(matrices @ q[t], [32], gain, 1e-6).flatten())
    return torch.stack(rows) * functional.silu(z)


def test_the_graph_api_has_the_delta_rule(device):
    torch.manual_seed(0)
    shapes = {"taps": (96, 4), "a_log": (2,), "dt_bias": (2,), "gain": (32,)}
    weights = {name: (torch.randn(shape) / 2).bfloat16().float() for name, shape in shapes.items()}
    one, other = torch.randn(41, 164).bfloat16().float(), torch.randn(3, 164).bfloat16().float()
    program = delta_graph(device, weights)

    def run(x, *sequences):
        return torch.from_dlpack(program(x=x.to(device), sequences=sequences)["y"]).cpu()

    first = run(torch.cat([one[:40], other[:2]]), (40, 0, [], 2), (2, 0, [], 1))
    second = run(torch.cat([other[2:], one[40:]]), (1, 2, [], 1), (1, 40, [], 2))
    for x, got in ((one, torch.cat([first[:40], second[1:]])), (other, torch.cat([first[40:], second[:1]]))):
        wanted = delta_definition(x, **weights)
        assert (got - wanted).norm() < 0.012 * wanted.norm()

    for blocks in ((1, 1), (0, 1), (1, 3)):
        with pytest.raises(InputError, match="needs one of its own from 1 to 2"):
            run(other[:2], *((1, 0, [], block) for block in blocks))
    with pytest.raises(InputError, match="nothing else may read"):
        delta_graph(device, weights, lambda state: state + 1)


def test_state_survives_chunks_and_preemption(device, written):
    folder = written("text")[0]
    sizes = {"kv_cache_tokens": 192, "max_model_len": 128, "max_num_batched_tokens": 24}
    llm = LLM(folder, device=device, poison_buffers=True, **sizes)
    results = llm.generate([random_tokens(40, seed) for seed in range(4)], greedy(50))
    assert llm._model.engine.stats().preemptions > 0
    check_against_solo(results, folder, device)


def test_choices_and_the_next_turn_reuse_a_prompt(device, written):
    def replies(**options):
        llm = LLM(written("text")[0], device=device, deterministic=True, kv_cache_tokens=1024, **options)
        turn, thinking = random_tokens(62, 0), [5, 6, 7, 8]
        (first,) = llm.generate(turn + thinking, SamplingParams(max_tokens=9, n=3, seed=1, ignore_eos=True))
        (second,) = llm.generate(turn + first.outputs[0].token_ids + [9, *thinking], greedy(9))
        return second.num_cached_tokens, [(o.token_ids, o.logprobs) for o in first.outputs + second.outputs]

    cached, outputs = replies()
    assert cached == 48 and outputs[0] != outputs[1]
    assert replies(enable_prefix_caching=False, max_num_seqs=1) == (0, outputs)


def test_the_file_as_it_is_published(written, copy_of):
    """Some tensors are in fp32, those of `mtp` go unused, and only an interval gives the layers' types."""

    def publish(tensors):
        for name in [name for name in tensors if name.endswith(("A_log", "linear_attn.norm.weight"))]:
            tensors[name] = tensors[name].float()
        tensors["mtp.norm.weight"] = tensors["model.language_model.norm.weight"]

    folder = copy_of("seeing")
    published.edit_tensors(folder, publish)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    text |= {"layer_types": None, "full_attention_interval": 2, "output_gate_type": "swish"}
    edit_json(folder / "config.json", text_config=text)
    got, wanted = (load(each, "cpu").logits(SEQUENCES[1:2], 33) for each in (folder, written("seeing")[0]))
    assert np.array_equal(got, wanted)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("output_gate_type", "sigmoid"),
        ("hidden_act", "gelu"),
        ("attn_output_gate", False),
        ("layer_types", [RECURRENT, FULL]),
        ("layer_types", [RECURRENT, "sliding_attention", FULL]),
        ("linear_num_key_heads", 0),
        ("linear_value_head_dim", 2**31 - 1),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(key, value, copy_of):
    folder = copy_of("text")
    edit_json(folder / "config.json", **{key: value})
    with pytest.raises(InputError, match=f"config.json: {key} is "):
        load(folder, "cpu")
