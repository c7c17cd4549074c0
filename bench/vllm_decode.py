"""Times vLLM on random weights of a real shape, and prints lines as `vdcores-bench --json` does.

A step is the median gap between tokens by wall clock, with every row running. The best run counts.

    python vllm_decode.py --model llama-3.1-8b --format fp8 --batches 1 8 --prefill 128 2048
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from importlib import import_module
from itertools import count as serial_numbers
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from torch_baseline.command_line import VLLM_FORMATS, count

CONTEXT, STEPS = 128, 64
LARGEST_GRAPH = 512  # in tokens; vLLM's default
# Not GPTQ: without weight files, vLLM would silently leave every module in bf16.
CODES = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": CODES}},
}


def config_of(bench: str, model: str, weights: str) -> dict[str, Any]:
    """Our own definition of the shape, with the keys that only vLLM needs."""
    run = subprocess.run(
        [bench, "inspect", "--model", model, "--config"], stdout=subprocess.PIPE, check=False
    )
    if run.returncode:
        raise SystemExit(run.returncode)
    config: dict[str, Any] = json.loads(run.stdout) | {"dtype": "bfloat16"}
    family = config["model_type"].removesuffix("_text")
    name = family.title().replace("_M", "M").replace("_O", "O")
    if family.startswith("qwen3_5"):  # vLLM has these only inside the models that also see
        text = config | {"mamba_ssm_dtype": "float32"}
        config = {
            "model_type": family,
            "architectures": [f"{name}ForConditionalGeneration"],
            "text_config": text,
        }
    config.setdefault("architectures", [f"{name}ForCausalLM"])
    return config | ({"quantization_config": INT4} if weights == "int4" else {})


def overrides_of(config: dict[str, Any]) -> dict[str, Any]:
    """Newer transformers turn Gemma 4's keys for its global layers into a table, which vLLM cannot read."""
    keys = {key: value for key, value in config.items() if "global_" in key}
    return keys | {"per_layer_config": None} if keys else {}


class WorkerCalls:
    """vLLM adds these methods to its worker, which is in another process."""

    model_runner: Any

    def clear_biases(self) -> None:
        """Random biases drown vLLM's tiny random weights, and would send all tokens to the same experts."""
        for name, tensor in self.model_runner.get_model().named_parameters():
            if name.endswith("bias"):
                tensor.data.zero_()

    def weight_bytes(self) -> int:
        return int(self.model_runner.model_memory_usage)


class Timer:
    def __init__(self, vllm: Any, folder: str, config: dict[str, Any], args: argparse.Namespace) -> None:
        Path(folder, "config.json").write_text(json.dumps(config))
        self._vllm, self._numbers = vllm, serial_numbers()
        graphs = sorted({*args.batches, *(tokens for tokens in args.prefill if tokens <= LARGEST_GRAPH)})
        self.llm = vllm.LLM(
            folder,
            hf_overrides=overrides_of(config),
            load_format="dummy",
            skip_tokenizer_init=True,
            language_model_only=True,
            enable_prefix_caching=False,
            max_model_len=max([CONTEXT, *args.prefill]) + STEPS,
            max_num_seqs=max(args.batches),
            max_num_batched_tokens=max([2048, *args.prefill, CONTEXT * max(args.batches) // 4]),
            compilation_config={"cudagraph_capture_sizes": graphs},  # the others only slow the start
            quantization="fp8" if args.format == "fp8" else None,
            worker_extension_cls="vllm_decode.WorkerCalls",
            **args.options,
        )
        self.llm.collective_rpc("clear_biases")
        self._vocab = self.llm.model_config.get_vocab_size()

    def _run(self, batch: int, prompt: int, tokens: int) -> list[tuple[float, int]]:
        """When each step's outputs came, in milliseconds from the start, and how many."""
        engine, steps = self.llm.llm_engine, []
        options = self._vllm.SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False
        )
        prompts = [{"prompt_token_ids": random.choices(range(self._vocab), k=prompt)} for _ in range(batch)]
        start = time.perf_counter()
        for ids in prompts:
            engine.add_request(str(next(self._numbers)), ids, options)
        while engine.has_unfinished_requests():
            rows = len(engine.step())
            steps.append((1000 * (time.perf_counter() - start), rows))
        return steps

    def step_ms(self, batch: int) -> float:
        gaps = [b[0] - a[0] for a, b in pairwise(self._run(batch, CONTEXT, STEPS)) if a[1] == b[1] == batch]
        if not gaps:
            raise SystemExit(f"vLLM never ran all {batch} sequences in a step")
        return statistics.median(gaps)

    def ttft_ms(self, prompt: int) -> float:
        return self._run(1, prompt, 1)[-1][0]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", required=True, help="a shape of vdcores-bench")
    parser.add_argument("--format", choices=VLLM_FORMATS, default="bf16", help="bf16 leaves gpt-oss in MXFP4")
    parser.add_argument("--batches", nargs="+", type=count, default=[1])
    parser.add_argument("--prefill", nargs="+", type=count, default=[], metavar="N", help="prompts' lengths")
    parser.add_argument("--repeats", type=count, default=4, help="runs of a case; the first also warms up")
    parser.add_argument("--options", type=json.loads, default={}, help="JSON: more arguments of vllm.LLM")
    parser.add_argument("--bench", default=str(Path(__file__).parents[1] / "build" / "vdcores-bench"))
    args = parser.parse_args(argv)
    try:
        config = config_of(args.bench, args.model, args.format)
    except OSError as error:
        parser.error(f"--bench: {error}")
    # It reports no usage, stays on loopback, and needs no FlashInfer to choose greedily.
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
    try:
        vllm = import_module("vllm")
    except ImportError as error:
        parser.error(f"this Python cannot import vLLM: {error}")
    with tempfile.TemporaryDirectory() as folder:
        timer = Timer(vllm, folder, config, args)
        head = {"version": 1, "model": args.model, "format": args.format, "vllm": vllm.__version__}
        # This shows whether the format took effect.
        head["weight_bytes"] = timer.llm.collective_rpc("weight_bytes")[0]
        head["device"] = torch.cuda.get_device_name()  # only now, since vLLM may fork
        for batch in args.batches:
            case = {"batch": batch, "contexts": [CONTEXT] * batch, "steps": STEPS}
            ms = min(timer.step_ms(batch) for _ in range(args.repeats))
            print(json.dumps(head | case | {"ms_per_step": ms}), flush=True)
        for prompt in args.prefill:
            ms = min(timer.ttft_ms(prompt) for _ in range(args.repeats))
            print(json.dumps(head | {"prefill": prompt, "ttft_ms": ms}), flush=True)


if __name__ == "__main__":
    main()
