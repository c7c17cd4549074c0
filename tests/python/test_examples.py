"""Runs examples/. The build has made the C++ ones against the installed package."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers

from vdcores import LLM, SamplingParams

ROOT = Path(__file__).parents[2]
BUILT = ROOT / "build" / "examples"
PLUGIN = BUILT / "own_operator" / "my_ops.so"
VDCORES = (sys.executable, "-m", "vdcores")


def run(*command, plugin="", status=0):
    env = os.environ | {"VDCORES_PLUGIN": str(plugin)}
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, env=env)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def greedy(model, prompt, device):
    llm = LLM(str(model), device=device, max_model_len=256)
    return llm.generate([prompt], SamplingParams(max_tokens=8, temperature=0))[0].outputs[0]


@pytest.mark.parametrize("name", ["fused_mlp", "solver", "placed_by_hand"])
def test_cpp_example(name, device):
    assert f"on {device}" in run(BUILT / name, device)


def test_fused_mlp_in_python():
    assert "relative error" in run(sys.executable, ROOT / "examples" / "fused_mlp.py")


def test_the_cpp_engine_says_what_the_package_says(real_model, device):
    prompt = "The capital of France is"
    expected = greedy(real_model, prompt, device)
    assert "Paris" in expected.text
    ids = tokenizers.Tokenizer.from_file(str(real_model / "tokenizer.json")).encode(prompt).ids
    assert [int(word) for word in run(BUILT / "generate", real_model, *ids).split()] == list(
        expected.token_ids
    )


def test_own_operator_from_cpp_and_python(device):
    assert "is right" in run(BUILT / "own_operator" / "check", PLUGIN, device)
    assert "is right" in run(sys.executable, ROOT / "examples" / "own_operator" / "check.py", PLUGIN, device)


def test_own_operator_inside_a_built_in_model(tiny_model, tiny_adapter, device, tmp_path):
    model = ["--model", tiny_model]
    generate = [*VDCORES, "generate", *model, "--device", device, "--token-ids", "5,6,7,8,9,10,11,12,13,14"]
    generate += ["--max-tokens", "3", "--temperature", "0", "--json"]
    usual, replaced = json.loads(run(*generate)), json.loads(run(*generate, plugin=PLUGIN))
    assert replaced["token_ids"] == usual["token_ids"]
    assert replaced["logprobs"] == pytest.approx(usual["logprobs"], abs=0.05)
    assert replaced["logprobs"] != usual["logprobs"]  # it rounds elsewhere, so this shows that it ran
    assert "while a plugin" in run(*generate, "--lora", f"a={tiny_adapter}", plugin=PLUGIN, status=2)

    assert "my_norm" not in run(*VDCORES, "inspect", *model)
    assert "my_norm" in run(*VDCORES, "inspect", *model, "--machine", "h100", plugin=PLUGIN)
    run(*VDCORES, "trace", *model, "--device", device, "--output", tmp_path / "trace.json", plugin=PLUGIN)
    assert "my_norm" in (tmp_path / "trace.json").read_text()
    bench = [*VDCORES, "bench", *model, "--device", device, "--batch", "1", "--steps", "2", "--json"]
    assert json.loads(run(*bench, plugin=PLUGIN))["ms_per_step"] > 0


def test_a_plugin_that_cannot_be_used_is_named(tiny_model, tmp_path):
    bench = [*VDCORES, "bench", "--model", tiny_model]
    assert "absent.so' cannot be loaded" in run(*bench, plugin=tmp_path / "absent.so", status=2)
    load = "from vdcores import _core; _core.load_plugin(_core.__file__)"
    assert "is not a plugin" in run(sys.executable, "-c", load, status=1)
    assert "'cuda:99' cannot be used" in run(*bench, "--device", "cuda:99", plugin=PLUGIN, status=2)


def test_effort_is_within_its_limits():
    counts = run(sys.executable, ROOT / "scripts" / "count_effort.py")
    assert all(f"{what}: " in counts for what in ("llama", "qwen2", "qwen3", "mistral", "own operator"))


@pytest.mark.release
def test_the_benchmark_runs_every_case():
    lines = run(sys.executable, ROOT / "bench" / "graph_api.py", "--tiny", "--device", "cpu").splitlines()
    mlps = {f"mlp-{shape}-batch-{batch}" for shape in ("1b", "8b") for batch in (1, 8)}
    others = {"solver", "chain", "product", "attention", "llama"}
    assert {json.loads(line)["case"] for line in lines} == others | mlps
