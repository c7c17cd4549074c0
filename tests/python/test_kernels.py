"""Kernels are compiled where they run. A mock driver stands in for the card."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from vdcores import InputError
from vdcores.graph import build_plugin

HERE = Path(__file__).parent
OWN_OPERATOR = HERE.parents[1] / "examples" / "own_operator"
SMALL = ("--max-num-seqs", "1", "--max-num-batched-tokens", "16")


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python beside a mock RTX 4090, with a kernel cache of its own."""
    folder = tmp_path_factory.mktemp("driver")
    compiler = ["c++", "-shared", "-fPIC", HERE / "mock_driver.cpp", "-o", folder / "libcuda.so.1"]
    subprocess.run(compiler, check=True)
    usual = {
        "LD_LIBRARY_PATH": folder,
        "VDCORES_CACHE_DIR": folder,
        "MOCK_CUDA": 13000,
        "MOCK_ARCHITECTURE": 89,
    }
    usual["VDCORES_NVRTC_OPTIONS"] = "--Ofast-compile=max"  # no kernel is run

    def run(*words, status=0, **variables):
        env = os.environ | {name: str(value) for name, value in (usual | variables).items()}
        done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, env=env)
        assert done.returncode == status, done.stderr
        return done

    run.cache = folder / "kernels"
    return run


def test_a_cache_that_was_filled_without_the_card_serves_every_request(python, tiny_model, tiny_adapter):
    # The mock runs no kernel, so it cannot tell which weights may be packed.
    flags = ["--model", tiny_model, *SMALL, "--enable-lora", "--quantization", "none"]
    drafts = '{"method": "ngram", "num_speculative_tokens": 1}'  # more would only be more kernels
    flags += ["--speculative-config", drafts]
    filled = python("-m", "vdcores", "compile", *flags, "--machine", "rtx-4090")
    assert "Compiling" in filled.stderr
    assert int(filled.stdout.splitlines()[-1].split()[0]) > 0  # registers
    assert "draw_in_slice" in filled.stdout and "accept_drafts" in filled.stdout

    script = f"""
import sys
from vdcores import LLM, SamplingParams
small = {{"max_num_seqs": 1, "max_num_batched_tokens": 16, "speculative_config": {drafts}}}
llm = LLM("{tiny_model}", device="cuda", quantization="none", enable_lora=True, **small)
print("ready", file=sys.stderr, flush=True)
llm.load_adapter("a", "{tiny_adapter}")
for options in ({{"temperature": 0}}, {{"temperature": 1}}, {{"top_p": 0.5, "logprobs": 2}}):
    for adapter in (None, "a"):
        llm.generate([[5] * 200, [6]], SamplingParams(max_tokens=3, **options), adapter=adapter)
"""
    before, after = python("-c", script).stderr.split("ready")
    assert "loaded machine code" in before and "loaded machine code" in after  # the adapter's, from the cache
    rounding_kernels = 3
    assert len(list(python.cache.iterdir())) == len(filled.stdout.splitlines()[1:]) + rounding_kernels
    assert "Compiling" not in before + after


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"MOCK_CUDA": 11080}, "supports CUDA 11.8, and NVRTC 13 needs driver 580 or newer"),
        ({"MOCK_ARCHITECTURE": 75}, "Mock card is sm_75, and VDCores needs sm_80 or newer"),
        ({"VDCORES_ARCHITECTURE": "sm_90"}, "must be from sm_80 to sm_89 on Mock card"),
        ({"VDCORES_NVRTC_OPTIONS": "--none"}, "unrecognized option"),
    ],
)
def test_a_card_that_cannot_be_used_is_explained(python, tiny_model, variables, message):
    command = ["-m", "vdcores", "generate", "--model", tiny_model, "--device", "cuda", *SMALL, "Hello"]
    assert message in python(*command, status=2, **variables).stderr


def test_an_operator_is_built_from_python_and_joins_the_kernels(python, tmp_path):
    # With a line that only the host's compiler takes.
    lines = (OWN_OPERATOR / "my_norm.h").read_text().splitlines()
    lines += ["#ifdef HOST_CODE_SHOWS", "inline std::string name;", "#endif"]
    header = tmp_path / "my norm.h"
    header.write_text("\r\n".join(lines), encoding="utf-8-sig")
    plugin = build_plugin(tmp_path / "ops.so", [header], ["MyNorm"])
    assert "is right" in python(OWN_OPERATOR / "check.py", plugin, "cpu").stdout

    # The mock computes nothing, so the check itself then fails.
    on_gpu = python(OWN_OPERATOR / "check.py", plugin, "cuda", status=1, VDCORES_ARCHITECTURE="sm_80").stderr
    assert "loaded PTX" in on_gpu and "Mismatched elements" in on_gpu
    broken = python(
        OWN_OPERATOR / "check.py", plugin, "cuda", status=1, VDCORES_NVRTC_OPTIONS="-DHOST_CODE_SHOWS"
    )
    assert f"{header}({len(lines) - 1}): error" in broken.stderr and "#if VD_HOST" in broken.stderr

    built, changes = re.subn(rb"[0-9a-f]{64}(?=\0)", b"0" * 64, Path(plugin).read_bytes())
    assert changes  # the digest of the headers
    Path(plugin).write_bytes(built)
    assert "other headers" in python(OWN_OPERATOR / "check.py", plugin, "cpu", status=1).stderr


def test_an_operator_that_the_host_cannot_compile_is_refused_at_its_line(tmp_path):
    (tmp_path / "bad.h").write_text("\n#include <absent>\n")
    with pytest.raises(InputError, match=r"bad\.h:2:"):
        build_plugin(tmp_path / "bad.so", [tmp_path / "bad.h"], ["Bad"])


@pytest.mark.release
def test_an_older_driver_takes_the_older_nvrtc(python, tiny_model, tmp_path):
    python("-m", "pip", "install", "--target", tmp_path, "nvidia-cuda-nvrtc-cu12==12.8.93")
    folders = f"{os.environ['VDCORES_NVRTC_PATH']}:{tmp_path}/nvidia/cuda_nvrtc/lib"
    command = ["-m", "vdcores", "generate", "--model", tiny_model, "--device", "cuda", *SMALL]
    command += ["--quantization", "none", "--speculative-config", '{"method": "none"}', "--max-tokens", "2"]
    done = python(*command, "Hello", MOCK_CUDA=12020, VDCORES_NVRTC_PATH=folders, VDCORES_NVRTC_OPTIONS="")
    assert "loaded machine code" in done.stderr


@pytest.mark.release
@pytest.mark.parametrize("machine", ["a100", "rtx-3090", "rtx-4090", "h100", "b200", "rtx-5090"])
@pytest.mark.parametrize(
    "model",
    [
        "llama-3.2-1b --enable-lora",
        "qwen3-8b --enable-lora",
        "qwen3-30b-a3b",
        "gpt-oss-20b",
        "qwen3.6-35b-a3b --quantization fp8",
        "qwen3.8-27b --quantization fp8",
        "gemma-4-31b --quantization fp8",
    ],
)
def test_every_kernel_compiles_and_none_that_decodes_spills(python, model, machine):
    flags = ["--model", *model.split(), "--machine", machine]
    kernels = python("-m", "vdcores", "compile", *flags, VDCORES_NVRTC_OPTIONS="").stdout.splitlines()[1:]
    assert not [line for line in kernels if "serialized" in line]
    decoding = [line for line in kernels if re.search("(decode|batch|verify)_attention", line)]
    assert decoding and not [line for line in decoding if line.split()[1:3] != ["0", "0"]]
