"""Gemma 3 and 4, Phi-3 and the text of Mistral 3, against transformers."""

import functools
import json
import re
import shutil

import numpy as np
import pytest
import torch

import quantized_checkpoints as published
from checkpoints import Reference, edit_json, heads, random_tokens, rope, write_adapter, write_checkpoint
from comparisons import check_every_step_shape, check_prefix_reuse, emulated_logits, load
from quantized_checkpoints import edit_tensors
from routing import steer_to_one_expert, untied_reference
from vdcores import InputError, _core

SEQUENCES = [random_tokens(length, length) for length in (70, 33, 17, 16, 15, 9, 2, 1)]
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = {"layer_types": [SLIDING, FULL], "sliding_window": 21, "tie_word_embeddings": True}
GEMMA3 = GEMMA | {"query_pre_attn_scalar": 200, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA4 = GEMMA | {"final_logit_softcapping": 5.0, "hidden_size_per_layer_input": 0}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, **heads(4, 2, 256)}
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 509,
    "global_head_dim": 256,
    **heads(2, 1, 64),
}
EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 48}
LONGROPE = rope(
    "longrope",
    partial_rotary_factor=0.5,
    short_factor=np.linspace(1, 2, 8).tolist(),
    long_factor=np.linspace(2, 30, 8).tolist(),
)
PHI3 = {"pad_token_id": 0}
MINISTRAL = rope("yarn", factor=2.0, original_max_position_embeddings=512, llama_4_scaling_beta=0.1)
CASES = {
    "gemma3-text": ("gemma3_text", GEMMA3 | heads(4, 1, 256)),
    "gemma3": ("gemma3_text", GEMMA3 | {"seeing": "gemma3", **heads(4, 2, 128)}),
    "gemma4": ("gemma4_text", GEMMA4_LARGE | {"seeing": "gemma4"}),
    "gemma4-small": ("gemma4_text", GEMMA4_SMALL),
    "gemma4-experts": ("gemma4_text", GEMMA4_LARGE | EXPERTS | {"seeing": "gemma4"}),
    "gemma4-all-experts": ("gemma4_text", GEMMA4_LARGE | EXPERTS | {"num_experts": 2}),  # so none is tied
    "gemma4-one-expert": (
        "gemma4_text",
        GEMMA4_LARGE | EXPERTS | {"top_k_experts": 1, "tie_word_embeddings": False},
    ),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4_LARGE | {"seeing": "gemma4_unified"}),
    "phi3": ("phi3", PHI3 | {"sliding_window": 21}),
    "phi3-longrope": ("phi3", PHI3 | LONGROPE | {"original_max_position_embeddings": 512}),
    "mistral3": ("mistral", {"seeing": "mistral3", "sliding_window": None}),
    "ministral3": ("ministral3", MINISTRAL | {"seeing": "mistral3"}),
}


def cases(*always, release=()):
    return pytest.mark.parametrize(
        "case", [*always, *(pytest.param(case, marks=pytest.mark.release) for case in release)]
    )


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Gives a case's folder and its logits."""

    @functools.cache
    def write(case):
        family, options = CASES[case]
        folder = write_checkpoint(tmp_path_factory.mktemp(case), family, **options)
        if case == "gemma4-one-expert":
            edit_tensors(folder, steer_to_one_expert)
        if case in ("gemma4-experts", "gemma4-one-expert"):
            return folder, untied_reference(folder, [len(tokens) for tokens in SEQUENCES])
        return folder, Reference(folder, SEQUENCES)

    return write


@pytest.fixture
def copy_of(written, tmp_path):
    return lambda case: shutil.copytree(written(case)[0], tmp_path / case)


def assert_same_logits(folder, other):
    got, wanted = (load(each, "cpu").logits(SEQUENCES[1:2], 33)[0] for each in (folder, other))
    assert (got == wanted).all()


@cases(*sorted(CASES.keys() - {"gemma4-all-experts", "gemma3", "mistral3"}), release=["gemma3", "mistral3"])
def test_random_checkpoint(case, device, written):
    folder, reference = written(case)
    check_every_step_shape(load(folder, device), reference, decoded=40)


@cases(
    "gemma4-experts",
    release=["gemma3-text", "gemma4", "gemma4-small", "phi3", "phi3-longrope", "mistral3", "ministral3"],
)
def test_random_checkpoint_in_the_emulator(case, written):
    folder, reference = written(case)
    first, second, *_ = reference.sequences
    reference.check(emulated_logits(folder, [first[:2], second[:2]], 1))
    reference.check(emulated_logits(folder, [first[:24], second[:19]], 8))


@pytest.mark.parametrize(("case", "count"), [("gemma3", 7), ("gemma4", 7), ("phi3-longrope", 5)])
def test_a_layer_has_few_operators(case, count, written):
    step = {"contexts": [1], "prefill": 0, "schedule": "", "on_notice": print, "cores": []}
    text = _core.inspect_model(str(written(case)[0]), machine="h100", graph=True, quantization="none", **step)
    operators = re.findall(r"^(\S+): rows x", text, re.MULTILINE)
    outside = {"model.embed_tokens", "model.embed_tokens.scaled", "lm_head", "capped_logits"}
    assert len(set(operators) - outside) == 2 * count, operators


@cases("gemma4", "phi3", release=["gemma3", "gemma4-small", "gemma4-all-experts", "mistral3"])
def test_an_adapter(case, device, written, tmp_path):
    folder, base = written(case)
    module = ("language_model" if "seeing" in CASES[case][1] else "model") + r"\.layers\.0\.mlp\.down_proj"
    left_out = {"exclude_modules": ".*(router|experts).*"} if "experts" in case else {}
    adapter = write_adapter(tmp_path, folder, r=8, alpha_pattern={module: 24}, **left_out)
    adapted = Reference(folder, SEQUENCES[1:2], adapter=adapter)
    assert adapted.excess(base.exact[1:2]) > 8
    engine = load(folder, device)
    engine.load_adapter("a", str(adapter))
    for rows in (1, 33):
        without, with_it = engine.logits(SEQUENCES[:2], rows, ["", "a"])
        base.check([without])
        adapted.check([with_it])


@cases("gemma4-small", release=["gemma3", "gemma4", "gemma4-all-experts", "phi3", "mistral3"])
def test_fewer_bits(case, device, written):
    """packed12 keeps the tolerance. fp8 has a sixteenth of bf16's precision, and gets as much more."""
    folder, reference = written(case)
    for rows in (1, 33):
        reference.check(load(folder, device, quantization="packed12").logits(SEQUENCES[:2], rows))
        for option in ("quantization", "kv_cache_dtype"):
            logits = load(folder, device, **{option: "fp8"}).logits(SEQUENCES[:2], rows)
            assert 1 < reference.excess(logits) < 16


@pytest.mark.parametrize(
    ("case", "write"),
    [
        ("phi3", functools.partial(published.write_awq, group=32)),
        ("ministral3", functools.partial(published.write_fp8, block=(None, None))),
        ("gemma4", functools.partial(published.write_fp8, block=(128, 128))),
        *(
            pytest.param(case, functools.partial(published.write_awq, group=32), marks=pytest.mark.release)
            for case in ("gemma3-text", "gemma4", "ministral3")
        ),
    ],
)
def test_a_quantized_checkpoint(case, write, device, tmp_path):
    family, options = CASES[case]
    folder, twin = write(tmp_path, family=family, **options)
    reference, engine = Reference(twin, SEQUENCES[1:3]), load(folder, device)
    for rows in (1, 33):
        reference.check(engine.logits(reference.sequences, rows))


@cases("gemma4-small", release=["gemma3", "gemma4-all-experts", "phi3", "mistral3"])
def test_a_prefix_is_reused_past_the_window(case, device, written):
    check_prefix_reuse(written(case)[0], device)


@cases("gemma4-experts", release=["gemma4", "gemma4-small"])
def test_deterministic_logits_do_not_depend_on_the_steps(case, device, written):
    engine = load(written(case)[0], device, deterministic=True)
    assert (engine.logits(SEQUENCES[:1], 70)[0] == engine.logits(SEQUENCES[:3], 3)[0]).all()


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_both_places_of_the_text_model(prefix, written, copy_of):
    def move(tensors):
        for name in list(tensors):
            moved = re.sub(r"^(model\.language_model|language_model\.model)\.", prefix, name)
            tensors[moved] = tensors.pop(name)
        assert prefix + "norm.weight" in tensors

    folder = copy_of("gemma3")
    edit_tensors(folder, move)
    assert_same_logits(folder, written("gemma3")[0])


def test_gemma3_in_the_older_spelling(written, copy_of):
    folder = copy_of("gemma3-text")
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["layer_types"]
    config |= {"sliding_window_pattern": 2, "rope_scaling": GEMMA3["rope_scaling"]}
    (folder / "config.json").write_text(json.dumps(config))
    assert_same_logits(folder, written("gemma3-text")[0])


def test_gemma4_as_it_was_published(written, copy_of):
    """It has no per_layer_config, and layers that share their keys still store a k_proj."""
    folder = copy_of("gemma4-small")
    edit_json(folder / "config.json", per_layer_config=None, global_head_dim=256)
    unused = {"model.layers.3.self_attn.k_proj.weight": torch.zeros(256, 128, dtype=torch.bfloat16)}
    edit_tensors(folder, lambda tensors: tensors.update(unused))
    assert_same_logits(folder, written("gemma4-small")[0])


def test_a_long_context_gets_the_long_factors(copy_of):
    folder, notices = copy_of("phi3-longrope"), []
    edit_json(folder / "config.json", original_max_position_embeddings=64)
    assert _core.Engine(str(folder), device="cpu").info.max_model_len == 64
    engine = load(folder, "cpu", on_notice=notices.append)
    assert any("long factors" in notice for notice in notices)
    Reference(folder, SEQUENCES[:1]).check(engine.logits(SEQUENCES[:1], 70))


def test_a_long_context_of_ministral_grows_its_queries(device, tmp_path):
    yarn = rope("yarn", factor=32.0, original_max_position_embeddings=16, llama_4_scaling_beta=0.5)
    folder = write_checkpoint(tmp_path, "ministral3", **yarn, max_position_embeddings=512)
    assert _core.Engine(str(folder), device="cpu").info.max_model_len == 16
    reference, engine = Reference(folder, SEQUENCES[:3]), load(folder, device)
    for rows in (1, 3, 70):
        reference.check(engine.logits(reference.sequences, rows))


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("gemma3-text", "attn_logit_softcapping", 50),
        ("gemma3-text", "use_bidirectional_attention", True),
        ("gemma4-small", "use_bidirectional_attention", "all"),
        ("gemma4-small", "num_kv_shared_layers", 3),
        ("gemma4-small", "vocab_size_per_layer_input", 100),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(case, key, value, copy_of):
    folder = copy_of(case)
    edit_json(folder / "config.json", **{key: value})
    with pytest.raises(InputError, match=f"config.json: {key} is "):
        load(folder, "cpu")


def sizes(model_type, hidden, inner, head_counts, head_dim, **others):
    return {
        "model_type": model_type,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": 2,
        **heads(*head_counts, head_dim),
        **others,
    }


SHARED = {"num_hidden_layers": 12, "num_kv_shared_layers": 6}
ONE_KEY = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
PUBLISHED = {
    "gemma-3-1b": sizes("gemma3_text", 1152, 6912, (4, 1), 256),
    "gemma-3-27b": sizes("gemma3_text", 5376, 21504, (32, 16), 128),
    "gemma-4-e2b": sizes("gemma4_text", 1536, 6144, (8, 1), 256, use_double_wide_mlp=True, **SHARED),
    "gemma-4-12b": sizes("gemma4_unified_text", 3840, 15360, (16, 8), 256, **ONE_KEY),
    "phi-3-mini": sizes("phi3", 3072, 8192, (32, 32), 96, vocab_size=32064),
    "phi-4-mini": sizes("phi3", 3072, 8192, (24, 8), 128, vocab_size=200064, partial_rotary_factor=0.75),
}


@pytest.mark.parametrize("machine", ["rtx-4090", pytest.param("h100", marks=pytest.mark.release)])
@cases("gemma-4-12b", release=sorted(PUBLISHED.keys() - {"gemma-4-12b"}))
def test_published_sizes_fit_shared_memory(case, machine, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[case]))
    for contexts, prefill in (([3000], 0), ([100] * 8, 0), ([100] * 32, 0), ([0], 512)):
        step = {"contexts": contexts, "prefill": prefill, "schedule": "", "on_notice": print, "cores": []}
        assert "bulk ring" in _core.inspect_model(
            str(tmp_path), machine=machine, graph=False, quantization="none", **step
        )
