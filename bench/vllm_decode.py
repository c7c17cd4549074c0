"""Times vLLM on random weights of a real shape, and prints lines as `vdcores-bench --json` does.

A step is the median gap between tokens by wall clock, with every row running. The best of four runs counts.

    python vllm_decode.py --model llama-3.1-8b --format fp8 --batches 1 8 --prefill 128 2048
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from importlib import import_module
from itertools import count as serial_numbers
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from torch_baseline.command_line import VLLM_FORMATS, count
from torch_baseline.model import PRESETS, Shape

CONTEXT, STEPS, RUNS = 128, 64, 4  # the first run also warms up
SHAPES = PRESETS | {"qwen3-30b-a3b": Shape(2048, 6144, 48, 32, 4, 128, 151936, qk_norm=True)}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
# Not GPTQ: without weight files, vLLM would silently leave every module in bf16.
CODES = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": CODES}},
}


def config_of(model: str, weights: str, positions: int) -> dict[str, Any]:
    shape = SHAPES[model]
    name = "Qwen3" if shape.qk_norm else "Qwen2" if shape.qkv_bias else "Llama"
    config = {
        "model_type": name.lower(),
        "architectures": [f"{name}ForCausalLM"],
        "dtype": "bfloat16",
        "max_position_embeddings": positions,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "vocab_size": shape.vocab,
    }
    if model not in PRESETS:
        config |= EXPERTS | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
    return config | ({"quantization_config": INT4} if weights == "int4" else {})


class Timer:
    def __init__(self, vllm: Any, folder: Path, args: argparse.Namespace) -> None:
        positions = max([CONTEXT, *args.prefill]) + STEPS
        (folder / "config.json").write_text(json.dumps(config_of(args.model, args.format, positions)))
        self._vllm, self._vocab, self._numbers = vllm, SHAPES[args.model].vocab, serial_numbers()
        self._llm = vllm.LLM(
            str(folder),
            load_format="dummy",
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            max_model_len=positions,
            max_num_seqs=max(256, *args.batches),
            max_num_batched_tokens=16384,
            gpu_memory_utilization=0.88,
            quantization="fp8" if args.format == "fp8" else None,
        )

    def _run(self, batch: int, prompt: int, tokens: int) -> list[tuple[float, int]]:
        """When each step's outputs came, in milliseconds from the start, and how many."""
        engine, steps = self._llm.llm_engine, []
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
    parser.add_argument("--model", choices=SHAPES, required=True)
    parser.add_argument("--format", choices=VLLM_FORMATS, default="bf16")
    parser.add_argument("--batches", nargs="+", type=count, default=[1])
    parser.add_argument("--prefill", nargs="+", type=count, default=[], metavar="N", help="prompts' lengths")
    args = parser.parse_args(argv)
    # It reports no usage, stays on loopback, and needs no FlashInfer to choose greedily.
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
    try:
        vllm = import_module("vllm")
    except ImportError as error:
        parser.error(f"this Python cannot import vLLM: {error}")
    with tempfile.TemporaryDirectory() as folder:
        timer = Timer(vllm, Path(folder), args)
        head = {"version": 1, "model": args.model, "format": args.format, "vllm": vllm.__version__}
        head["device"] = torch.cuda.get_device_name()  # only now, since vLLM may fork
        for batch in args.batches:
            case = {"batch": batch, "contexts": [CONTEXT] * batch, "steps": STEPS}
            ms = min(timer.step_ms(batch) for _ in range(RUNS))
            print(json.dumps(head | case | {"ms_per_step": ms}), flush=True)
        for prompt in args.prefill:
            ms = min(timer.ttft_ms(prompt) for _ in range(RUNS))
            print(json.dumps(head | {"prefill": prompt, "ttft_ms": ms}), flush=True)


if __name__ == "__main__":
    main()
