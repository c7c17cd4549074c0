"""The PyTorch baseline: a greedy bf16 decode step or a prefill, on random weights of real model shapes.

The step follows the gpt-fast recipe: fused QKV and gate/up projections through cuBLAS, a static KV cache,
norms, RoPE and SwiGLU fused by torch.compile, attention over exactly the context, then the LM head and
argmax, all replayed as one CUDA graph and timed on the device.

Prints one JSON line for each variant of each case; the baseline of a case is its fastest line. A variant
that fails, or whose logits are not the eager step's, gets a line with "error", and the others go on. The exit
status is then 3, which tells it from a crash.

The first case of a process runs some percent faster than later ones, so a fair run has one case.

    python torch_decode.py --models llama-3.1-8b --batches 8 --contexts 4096
    python torch_decode.py --models llama-3.1-8b --uneven 16384,128,128,128
    python torch_decode.py --models llama-3.1-8b --prefill 2048
    python torch_decode.py --models llama-3.2-1b --batches 8 --ranks 8,16,32,64 --lora fused
    python torch_decode.py --models tiny --device cpu --attention flash --no-compile
"""

import argparse
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_baseline.adapters import METHODS, adapter_bytes, with_adapters
from torch_baseline.batch import ATTENTIONS, Batch
from torch_baseline.command_line import SOME_VARIANT_FAILED, count
from torch_baseline.model import EAGER, PRESETS, Model, Stages, random_model

WARMUP_STEPS = 10
# Correct bf16 implementations of a deep random model differ by a few percent, unrelated logits by 140%.
LARGEST_LOGIT_ERROR = 0.2


@dataclass(frozen=True)
class Case:
    contexts: list[int]
    ranks: list[int]  # of each row's adapter; empty without adapters
    prefill: bool = False


def capture(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay


def device_times_ms(step: Callable[[], Tensor], steps: int) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(steps + 1)]
    events[0].record()
    for event in events[1:]:
        step()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in itertools.pairwise(events)]


def host_times_ms(step: Callable[[], Tensor], steps: int) -> list[float]:
    stamps = [time.perf_counter()]
    for _ in range(steps):
        step()
        stamps.append(time.perf_counter())
    return [1000 * (end - start) for start, end in itertools.pairwise(stamps)]


def measure(
    batch: Batch, model: Model, reference: Model, stages: Stages, attention: str, steps: int
) -> dict[str, float]:
    """Compares one step's logits with those of `reference` run eagerly, then times the step."""
    first_tokens = batch.tokens.clone()
    expected = batch.step(reference, EAGER).float()

    def plain_step() -> Tensor:
        return batch.step(model, stages, attention)

    plain_step()  # compiles and autotunes, which capture does not allow
    on_gpu = batch.tokens.is_cuda
    step = capture(plain_step) if on_gpu else plain_step
    batch.tokens.copy_(first_tokens)
    error = ((step().float() - expected).norm() / expected.norm()).item()
    if not error <= LARGEST_LOGIT_ERROR:
        raise ValueError(f"the logits differ from the eager step's by {error:.0%}")

    times = (device_times_ms if on_gpu else host_times_ms)(step, WARMUP_STEPS + steps)[WARMUP_STEPS:]
    return {
        "ttft_ms" if batch.prefill else "ms_per_step": round(statistics.median(times), 4),
        "ms_min": round(min(times), 4),
        "ms_max": round(max(times), 4),
        "logit_error_vs_eager": round(error, 4),
    }


def describe(error: Exception) -> dict[str, Any]:
    return {"error": f"{type(error).__name__}: {error}"[:1000]}


def run_case(base: Model, case: Case, stages: Stages, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    def adapted(method: str | None) -> Model:
        with torch.device(args.device):
            return with_adapters(base, case.ranks, method) if method else base

    with torch.device(args.device):
        batch = Batch(base.shape, case.contexts, case.prefill)
    reference = adapted("bmm" if case.ranks else None)
    size = base.bytes_per_step() + batch.cache_bytes() + adapter_bytes(base, case.ranks)
    steps = max(args.steps // 10, 1) if case.prefill else args.steps
    attentions = [name for name in args.attention if not (case.prefill and name == "varlen")]
    for method, attention in itertools.product(args.lora if case.ranks else [None], attentions):
        start = time.monotonic()
        try:
            result = measure(batch, adapted(method), reference, stages, attention, steps)
        except Exception as error:
            result = describe(error)
        seconds = round(time.monotonic() - start, 1)
        yield {"attention": attention, "lora": method, **result, "bytes_per_step": size, "took_s": seconds}


def cases(args: argparse.Namespace) -> Iterator[Case]:
    batches = args.batches or ([] if args.uneven or args.prefill else [1])
    even = [[context] * batch for batch in batches for context in args.contexts]
    for contexts, ranks in itertools.product(even + args.uneven, args.ranks):
        yield Case(contexts, [ranks[row % len(ranks)] for row in range(len(contexts))] if ranks else [])
    for length in args.prefill:
        yield Case([length], [], prefill=True)


def counts(text: str) -> list[int]:
    return [count(item) for item in text.split(",")]


def ranks(text: str) -> list[int]:
    return [] if text == "0" else counts(text)


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--models", nargs="+", choices=PRESETS, required=True)
    add("--batches", nargs="+", type=count, help="default: 1, unless --uneven or --prefill is given")
    add("--contexts", nargs="+", type=count, default=[128], help="for each of --batches")
    add("--uneven", nargs="+", type=counts, default=[], metavar="N,N,...", help="a batch by its contexts")
    add("--prefill", nargs="+", type=count, default=[], metavar="N", help="a prompt by its length")
    add(
        "--ranks", nargs="+", type=ranks, default=[[]], metavar="R,R,...", help="dealt over the rows; 0: none"
    )
    add("--attention", nargs="+", choices=ATTENTIONS, default=ATTENTIONS)
    add("--lora", nargs="+", choices=METHODS, default=list(METHODS))
    add("--steps", type=count, default=100, help="timed steps of a case; a prefill gets a tenth")
    add("--layers", type=count, help="overrides the depth; 1 warms the compile cache")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--no-compile", action="store_true", help="for debugging")
    add(
        "--inductor",
        nargs="+",
        default=[],
        metavar="OPTION",
        help="Inductor options to turn on; coordinate_descent_tuning also replaces cuBLAS by generated "
        "kernels at batch 1",
    )
    args = parser.parse_args(argv)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch finds no GPU")
    return args


def run_model(name: str, stages: Stages, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    shape = replace(PRESETS[name], layers=args.layers or PRESETS[name].layers)
    with torch.device(args.device):
        model = random_model(shape)
    for case in cases(args):
        torch._dynamo.reset()
        label = {"model": name, "layers": shape.layers, "batch": len(case.contexts), **vars(case)}
        try:
            yield from (label | result for result in run_case(model, case, stages, args))
        except torch.OutOfMemoryError as error:
            yield label | describe(error)


@torch.no_grad()
def main(argv: list[str] | None = None) -> int:
    args = parse_args(argv)
    # Inductor picks among kernels by timing them. A cached pick may come from a run that shared the card.
    options: dict[str, Any] = {"autotune_local_cache": False} | dict.fromkeys(args.inductor, True)
    stages = tuple(
        stage if args.no_compile else torch.compile(stage, fullgraph=True, dynamic=False, options=options)
        for stage in EAGER
    )
    device = torch.cuda.get_device_name() if args.device == "cuda" else "cpu"
    setup = {
        "compiled": not args.no_compile,
        "inductor": args.inductor,
        "device": device,
        "torch": torch.__version__,
    }
    failed = False
    for name in args.models:
        for line in run_model(name, stages, args):
            print(json.dumps(line | setup), flush=True)
            failed |= "error" in line
    return SOME_VARIANT_FAILED if failed else 0


if __name__ == "__main__":
    sys.exit(main())
