"""Families from outside the tree get all that the built-in ones get."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoints import (
    TAGGED_TEMPLATE,
    Reference,
    edit_json,
    make_tokenizer,
    random_tokens,
    write_adapter,
    write_checkpoint,
)
from comparisons import check_against_solo, check_every_step_shape, greedy, load, random_sequences
from servers import serve
from vdcores import LLM, InputError, _core, family
from vdcores import graph as vg

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def olmo2(tmp_path_factory):
    runpy.run_path(str(EXAMPLES / "olmo2.py"))
    folder = write_checkpoint(tmp_path_factory.mktemp("olmo2"), "olmo2")
    make_tokenizer().save(str(folder / "tokenizer.json"))
    config = {"chat_template": TAGGED_TEMPLATE, "bos_token": "<|bos|>", "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def llama_with(model_type, folder, before_layer=lambda m, x: x, after=lambda logits: logits):
    """Makes the Llama in `folder` one of a family that does a little more."""
    edit_json(folder / "config.json", model_type=model_type)

    @family.register(model_type)
    def logits(root, c, tokens):
        def layer(m, index, x):
            x = before_layer(m, x)
            x = x + family.self_attention(m["self_attn"], c, m["input_layernorm"].rms_norm(x, c.eps))
            return x + family.gated_mlp(m["mlp"], c, m["post_attention_layernorm"].rms_norm(x, c.eps))

        return after(family.decoder(root, c, tokens, layer))


def test_the_guides_family_matches_transformers(olmo2, device, tmp_path):
    engine, sequences = load(olmo2, device), random_sequences(olmo2)
    check_every_step_shape(engine, Reference(olmo2, sequences, device))
    engine.load_adapter("tuned", str(write_adapter(tmp_path, olmo2, r=8)))
    tuned = Reference(olmo2, sequences[1:3], device, tmp_path)
    for rows in (1, 33):
        tuned.check(engine.logits(tuned.sequences, rows, ["tuned", "tuned"]))


def test_the_guides_family_answers_the_openai_client(olmo2):
    messages = [{"role": "user", "content": "the weather in the city " * 8}]
    expected = LLM(str(olmo2), device="cpu").chat(messages, greedy(6))
    check_against_solo(expected, olmo2, "cpu")
    with serve(olmo2, env=os.environ | {"VDCORES_FAMILIES": str(EXAMPLES / "olmo2.py")}) as server:
        client = openai.OpenAI(base_url=server.url, api_key="none")
        options = {"max_tokens": 6, "temperature": 0, "extra_body": {"ignore_eos": True}}
        first, again = (
            client.chat.completions.create(model="base", messages=messages, **options) for _ in "12"
        )
    assert first.choices[0].message.content == expected[0].outputs[0].text
    assert again.usage.prompt_tokens_details.cached_tokens >= 32


def test_a_llama_in_python_compiles_to_the_same_programs():
    script = """
import contextlib, io, runpy, sys
from vdcores.cli import main
from vdcores.family import register

def programs():
    with contextlib.redirect_stdout(io.StringIO()) as text:
        for step in ("--batch=1", "--batch=8", "--prefill=64"):
            assert main(["inspect", "--model=smollm2-135m", "--core=0,131", step]) == 0
    return text.getvalue()

built_in = programs()
llama, calls = runpy.run_path(sys.argv[1])["llama"], []
register("llama")(lambda *arguments: calls.append(1) or llama(*arguments))
assert programs() == built_in and calls
"""
    subprocess.run([sys.executable, "-c", script, EXAMPLES / "llama.py"], check=True)


def test_a_family_in_a_plugin_matches_transformers(device, tmp_path):
    scales = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4}
    write_checkpoint(tmp_path, "granite", logits_scaling=2.0, tie_word_embeddings=True, **scales)
    reference = Reference(tmp_path, [random_tokens(length, length) for length in (40, 9)], device)
    # A process keeps its plugin.
    script = f"""
import numpy, vdcores._core
engine = vdcores._core.Engine({str(tmp_path)!r}, device={device!r}, kv_cache_tokens=256)
for rows in (1, 17):
    numpy.savez(f"{tmp_path}/{{rows}}.npz", *engine.logits({reference.sequences}, rows))
"""
    plugin = EXAMPLES.parent / "build" / "examples" / "own_family" / "granite.so"
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"VDCORES_PLUGIN": str(plugin)}
    )
    for rows in (1, 17):
        reference.check(list(np.load(tmp_path / f"{rows}.npz").values()))


def test_a_block_of_state_follows_its_sequence(device, tmp_path):
    def shift(module, inputs):
        if type(module).__name__ == "LlamaDecoderLayer":
            return (inputs[0] + torch.nn.functional.pad(inputs[0], (0, 0, 1, -1)), *inputs[1:])

    write_checkpoint(tmp_path, "llama")
    with torch.nn.modules.module.register_module_forward_pre_hook(shift):
        reference = Reference(tmp_path, random_sequences(tmp_path), device)
    llama_with("shifted", tmp_path, before_layer=lambda m, x: x + m.previous(x))
    check_every_step_shape(load(tmp_path, device), reference)


def test_each_layer_has_a_cache_of_its_own_shape(device, tmp_path):
    @family.register("uneven")
    def logits(root, c, tokens):
        def layer(m, index, x):
            normed, attn = m["input_layernorm"].rms_norm(x, c.eps), m["self_attn"]
            q, k, v = (
                attn[f"{n}_proj"].linear(normed, 32 * count) for n, count in (("q", 4), ("k", 1), ("v", 1))
            )
            # Copies of the one KV head change the cache, and not the answer.
            k, v = (vg.concat([heads] * (1 + index)) for heads in (family.rope(k, c), v))
            mixed = attn.attend(family.rope(q, c), k, v, head_dim=32, window=100 * index)
            x = x + attn["o_proj"].linear(mixed, c.hidden)
            return x + family.gated_mlp(m["mlp"], c, m["post_attention_layernorm"].rms_norm(x, c.eps))

        return family.decoder(root, c, tokens, layer)

    write_checkpoint(tmp_path, "llama", num_key_value_heads=1)
    reference = Reference(tmp_path, [random_tokens(length, length) for length in (40, 9)], device)
    edit_json(tmp_path / "config.json", model_type="uneven")
    engine = load(tmp_path, device)
    for rows in (1, 20):
        reference.check(engine.logits(reference.sequences, rows))


def test_a_product_too_small_for_adapters_does_not_bar_the_others(tmp_path):
    base = write_checkpoint(tmp_path / "base", "llama", num_hidden_layers=1)
    adapter = write_adapter(tmp_path / "adapter", base, r=8, target_modules=["q_proj", "down_proj"])
    reference = Reference(base, [random_tokens(12, 1)], adapter=adapter)
    weights = load_file(base / "model.safetensors")
    save_file(weights | {"model.layers.0.router.weight": torch.zeros(1, 128)}, base / "model.safetensors")
    llama_with("routed", base, before_layer=lambda m, x: x + m["router"].linear(x, 1))
    engine = load(base, "cpu")
    engine.load_adapter("tuned", str(adapter))
    reference.check(engine.logits(reference.sequences, 1, ["tuned"]))


def test_a_product_beside_the_head_takes_no_adapter(tmp_path):
    @family.register("two_heads")
    def logits(root, c, tokens):
        x = root["model.embed_tokens"].embed(tokens, c.vocab, c.hidden)
        beside = root["model.layers.0.self_attn.q_proj"].linear(x, c.hidden)
        return family.language_head(root, c, x) * vg.reduce("sum", beside)

    base = write_checkpoint(tmp_path / "base", "llama", num_hidden_layers=1)
    adapter = write_adapter(tmp_path / "adapter", base, r=8, target_modules=["q_proj"])
    weights = load_file(base / "model.safetensors")
    used = {name: weights[name] for name in weights if re.search("embed|lm_head|q_proj", name)}
    save_file(used, base / "model.safetensors")
    edit_json(base / "config.json", model_type="two_heads")
    with pytest.raises(InputError, match="q_proj"):
        load(base, "cpu").load_adapter("tuned", str(adapter))


def test_a_family_may_take_a_matrix_apart(device, tmp_path):
    write_checkpoint(tmp_path, "llama", num_hidden_layers=1)
    reference = Reference(tmp_path, [random_tokens(20, 1)], device)
    taps = torch.stack([torch.randn(128), torch.ones(128), torch.randn(128)], 1)
    weights = load_file(tmp_path / "model.safetensors") | {"model.layers.0.taps": taps}
    save_file(weights, tmp_path / "model.safetensors")
    llama_with("tapped", tmp_path, before_layer=lambda m, x: x * m.matrix("taps", 128, 3).T[1:2])
    engine = load(tmp_path, device)
    for rows in (1, 20):
        reference.check(engine.logits(reference.sequences, rows))


def test_a_family_may_gather_by_indices_that_it_computes(device, tmp_path):
    @family.register("looked_up_twice")
    def logits(root, c, tokens):
        table = root["model.embed_tokens"].matrix("weight", c.vocab, c.hidden)
        nearest = vg.argmax(vg.linear(vg.gather(table, tokens), table))  # each token itself
        return family.decoder(root, c, nearest, lambda m, index, x: layer(m, c, x))

    def layer(m, c, x):
        x = x + family.self_attention(m["self_attn"], c, m["input_layernorm"].rms_norm(x, c.eps))
        return x + family.gated_mlp(m["mlp"], c, m["post_attention_layernorm"].rms_norm(x, c.eps))

    write_checkpoint(tmp_path, "llama")
    reference = Reference(tmp_path, [random_tokens(20, seed) for seed in (1, 2)], device)
    edit_json(tmp_path / "config.json", model_type="looked_up_twice")
    engine = load(tmp_path, device)
    for rows in (1, 20):
        reference.check(engine.logits(reference.sequences, rows))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"before_layer": lambda m, x: x - vg.reduce("mean", x, axis=0)}, "mixes the rows of a step"),
        ({"before_layer": lambda m, x: vg.gather(x, vg.argmax(x))}, "mixes the rows of a step"),
        ({"after": lambda logits: logits[:, :9]}, "must return a row of 509 logits"),
        ({"after": lambda logits: None}, "must return a Value, not NoneType"),
        ({"before_layer": lambda m, x: x * m.row("absent", 128)}, "has no tensor model.layers.0.absent"),
    ],
)
def test_a_family_that_cannot_be_served_is_refused(changes, message, tmp_path):
    write_checkpoint(tmp_path, "llama", num_hidden_layers=1)
    llama_with("faulty", tmp_path, **changes)
    with pytest.raises(InputError, match=message):
        _core.Engine(str(tmp_path), device="cpu")
