"""Times programs built with the public graph API against their baselines. See docs/graph-api.md.

Prints a line of JSON for each measurement. Each case runs in a process of its own, so it fails alone.
"""

import argparse
import functools
import itertools
import json
import runpy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from torch.nn.attention import SDPBackend, sdpa_kernel

from vdcores import _core
from vdcores import graph as vg

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
from fused_mlp import fused_mlp, torch_mlp

EXAMPLES = Path(sys.path[0])
Results = Iterator[dict[str, Any]]
Work = Callable[[], object]


class Bench:
    def __init__(self, place: str, tiny: bool) -> None:
        self.place, self.tiny, self.device = place, tiny, vg.Device(place)
        self.is_gpu = place.startswith("cuda")

    def random(self, *shape: int, scale: float = 1) -> torch.Tensor:
        return (torch.randn(shape, device=self.place) * scale).bfloat16()

    def compare(self, calls: int, **contenders: Work) -> dict[str, float]:
        """Median microseconds a call, by the wall clock. Contenders take turns, after an untimed round."""
        calls = 2 if self.tiny else calls
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for _, (name, work) in itertools.product(range(6), contenders.items()):
            start = time.perf_counter()
            for _ in range(calls):
                work()
            self.device.synchronize()
            if self.is_gpu:
                torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) / calls * 1e6)
        return {f"{name}_us": round(statistics.median(values[1:]), 2) for name, values in times.items()}

    def on_and_off(
        self, graph: vg.Graph, option: str, x: torch.Tensor
    ) -> tuple[dict[str, float], torch.Tensor]:
        """Times a graph from x to y with and without an option of the schedule, which must not change y."""
        on, off = graph.compile(self.device), graph.compile(self.device, f"{option}=0")
        y, other = torch.empty_like(x), torch.empty_like(x)
        times = self.compare(100, on=lambda: on.run(x=x, y=y), off=lambda: off.run(x=x, y=other))
        assert torch.equal(y, other), f"{option} changes the result"
        return times | {f"{option}_speedup": round(times["off_us"] / times["on_us"], 3)}, y

    def captured(self, work: Work) -> Work:
        work()
        if not self.is_gpu:
            return work
        cuda_graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(cuda_graph):
            work()
        return cuda_graph.replay


def error_of(actual: torch.Tensor, expected: torch.Tensor, limit: float) -> float:
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    assert error < limit, f"the result is off by {error}"
    return round(error, 6)


def solver(bench: Bench) -> Results:
    """Twelve conjugate gradient steps, as in examples/solver.cpp."""
    for size in [64] if bench.tiny else [4096, 8192]:
        index = torch.arange(size, device=bench.place)
        a, b = 0.5 ** (index[:, None] - index).abs().float(), bench.random(1, size).float()
        graph = vg.Graph()
        matrix = graph.constant("a", bench.device.pack(a.bfloat16().cpu()))
        residual = direction = graph.input("x", (1, size))
        x, norm = residual * 0, vg.reduce("sum", residual * residual)
        for left in reversed(range(12)):
            product = vg.linear(direction, matrix)
            step = norm / vg.reduce("sum", direction * product)
            if not left:
                graph.output("y", x + step * direction)
                break
            residual = residual - step * product
            last_norm, norm = norm, vg.reduce("sum", residual * residual)
            kept = norm / last_norm
            x = x + step * direction
            direction = residual + kept * direction
        times, y = bench.on_and_off(graph, "run_ahead", b)
        yield {"size": size, "residual": error_of(y @ a, b, 0.02)} | times


def chain(bench: Bench) -> Results:
    """Eight rounds of layer norm, GELU, softmax and a residual add."""
    for shape in [(12, 32)] if bench.tiny else [(128, 1024), (1024, 1024)]:
        start, gain = bench.random(*shape).float(), bench.random(shape[1]).float()
        graph = vg.Graph()
        x, gains, expected = graph.input("x", shape), graph.constant("gain", gain), start
        for _ in range(8):
            x = x + vg.softmax(vg.map("gelu", vg.layer_norm(x, gains)))
            normed = torch.nn.functional.layer_norm(expected, gain.shape, gain)
            expected = expected + torch.nn.functional.gelu(normed).softmax(1)
        graph.output("y", x)
        times, y = bench.on_and_off(graph, "local_links", start)
        yield {"shape": shape, "error": error_of(y, expected, 1e-3)} | times


def product(bench: Bench) -> Results:
    """a times the transpose of b, with b packed beforehand and as it lies. The baseline is cuBLAS."""
    size = 64 if bench.tiny else 4096
    a, b = bench.random(size, size), bench.random(size, size)
    y, other, expected = (torch.empty_like(a) for _ in range(3))

    def program(packs: bool) -> vg.Program:
        graph = vg.Graph()
        weight = graph.constant("b", bench.device.pack(b.cpu()) if packs else b)
        graph.output("y", vg.matmul(graph.input("a", (size, size), "bf16"), weight, transpose_b=True), "bf16")
        return graph.compile(bench.device)

    packed, plain = program(True), program(False)
    times = bench.compare(
        30,
        packed=lambda: packed.run(a=a, y=y),
        plain=lambda: plain.run(a=a, y=other),
        torch=lambda: torch.mm(a, b.T, out=expected),
    )
    rates = {name.replace("_us", "_tflops"): round(2e-6 * size**3 / us, 1) for name, us in times.items()}
    yield {"size": size, "error": max(error_of(out, expected, 0.01) for out in (y, other))} | times | rates


def flash_attention_3(*heads: torch.Tensor) -> dict[str, Callable[[], object]]:
    """vLLM's kernel, on a Hopper card where vLLM is installed."""
    if not (heads[0].is_cuda and torch.cuda.get_device_capability()[0] == 9 and find_spec("vllm")):
        return {}
    attend = import_module("vllm.vllm_flash_attn").flash_attn_varlen_func
    q, k, v = (part[0].transpose(0, 1) for part in heads)
    bounds = torch.tensor([0, len(q)], dtype=torch.int32, device=q.device)
    sizes = {"max_seqlen_q": len(q), "max_seqlen_k": len(q), "cu_seqlens_q": bounds, "cu_seqlens_k": bounds}
    return {"flash_attention_3": lambda: attend(q=q, k=k, v=v, **sizes, causal=True, fa_version=3)}


def attention(bench: Bench) -> Results:
    """A prompt's attention in a layer of llama-3.1-8b. The baselines have no RoPE and no pages."""
    tokens, kv_heads, group, dim = 48 if bench.tiny else 8192, 8, 4, 128
    slices = bench.random(tokens, kv_heads, group + 2, dim)
    q, k, v = (
        part.flatten(1, 2).contiguous().transpose(0, 1)[None] for part in slices.split([group, 1, 1], 2)
    )
    qkv, y = slices.flatten(1), bench.random(tokens, kv_heads * group * dim)
    graph, pages = vg.Graph(), list(range(tokens // 16))
    cache = graph.constant("cache", bench.device.kv_cache(len(pages), kv_heads, dim))
    still = graph.constant("frequencies", torch.zeros(1, dim // 2, device=bench.place))  # as costly as any
    mixed = vg.attention(
        graph.input("qkv", qkv.shape, "bf16"), cache, still, heads=kv_heads * group, kv_heads=kv_heads
    )
    graph.output("y", mixed, "bf16")
    program, sequences = graph.compile(bench.device), [(tokens, 0, pages)]

    def theirs() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if bench.is_gpu else SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    times = bench.compare(
        30,
        with_rope=lambda: program.run(qkv=qkv, y=y, sequences=sequences),
        cudnn=theirs,
        **flash_attention_3(q, k, v),
    )
    events = json.loads(program.trace(qkv=qkv, y=y, sequences=sequences).perfetto_json)["traceEvents"]
    ends = [
        (event["ts"] + event["dur"], event["args"]["handler"])
        for event in events
        if "handler" in event.get("args", ())
    ]
    rope_share = max(end for end, handler in ends if "append" in handler) / max(ends)[0]
    times["without_rope_us"] = round(times["with_rope_us"] * (1 - rope_share), 2)
    yield {"tokens": tokens, "error": error_of(y, theirs()[0].transpose(0, 1).flatten(1), 0.01)} | times


def engine_step_us(bench: Bench, model: str, context: int, steps: int) -> float:
    sizes: dict[str, Any] = {"max_model_len": 512, "max_num_seqs": 1, "kv_cache_tokens": 2048}
    engine = _core.Engine(model, device=bench.place, speculative_config='{"method": "none"}', **sizes)
    times = []
    for first in range(4):
        engine.add(range(first, first + context), max_tokens=steps + 8, temperature=0, ignore_eos=True)
        arrivals = []
        while engine.has_work():
            arrivals += [time.perf_counter() for _ in engine.step()]
        times.append((arrivals[4 + steps] - arrivals[4]) / steps * 1e6)
    return round(statistics.median(times[1:]), 2)


def rebuilt_llama(bench: Bench) -> Results:
    """The family of examples/llama.py against the built-in one, decoding one sequence."""
    model, context, steps = ("smollm2-135m", 2, 2) if bench.tiny else ("llama-3.2-1b", 128, 64)
    theirs = engine_step_us(bench, model, context, steps)
    runpy.run_path(str(EXAMPLES / "llama.py"))
    ours = engine_step_us(bench, model, context, steps)
    yield {"model": model, "built_in_us": theirs, "rebuilt_us": ours, "ratio": round(ours / theirs, 3)}


def one_mlp(
    bench: Bench, batch: int, copies: list[list[torch.Tensor]], on_host: list[torch.Tensor]
) -> dict[str, float]:
    x = bench.random(batch, on_host[1].shape[1])
    y, compiled = torch.empty_like(x), torch.compile(torch_mlp, dynamic=False, disable=bench.tiny)

    def ours(group: list[list[torch.Tensor]]) -> Work:
        graph = vg.Graph()
        value = graph.input("x", (batch, x.shape[1]), "bf16")
        for index, weights in enumerate(group):
            value = fused_mlp(graph, f"mlp.{index}", value, weights[0], *on_host[1:])
        graph.output("y", value, "bf16")
        program = graph.compile(bench.device)
        return lambda: program.run(x=x, y=y)

    def theirs(group: list[list[torch.Tensor]]) -> torch.Tensor:
        value = x
        for weights in group:
            value = compiled(value, *weights)
        return value

    def in_turn(works: list[Work]) -> Work:
        return lambda: [work() for work in works]

    times = bench.compare(
        50,
        vdcores=in_turn([ours([weights]) for weights in copies]),
        torch=in_turn([bench.captured(functools.partial(theirs, [weights])) for weights in copies]),
        vdcores_chained=ours(copies),
        torch_chained=bench.captured(lambda: theirs(copies)),
    )
    return {"error": error_of(y, theirs(copies), 0.03)} | {
        name: round(us / len(copies), 2) for name, us in times.items()
    }


def mlp(hidden: int, inner: int, batch: int, bench: Bench) -> Results:
    """examples/fused_mlp.py against torch.compile in CUDA graphs: a launch for each MLP, and one for a chain.

    Four copies of the weights take turns, so that none stays in L2.
    """
    if bench.tiny:
        hidden, inner = hidden // 64, inner // 64
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    weights = [bench.random(hidden), *(bench.random(*shape, scale=shape[1] ** -0.5) for shape in shapes)]
    copies = [[weight.clone() for weight in weights] for _ in range(4)]
    times = one_mlp(bench, batch, copies, [weight.cpu() for weight in weights])
    yield {"tuned": torch._inductor.config.coordinate_descent_tuning} | times


CASES: dict[str, Callable[[Bench], Results]] = {
    "chain": chain,
    "solver": solver,
    "product": product,
    "attention": attention,
    "llama": rebuilt_llama,
    # What PyTorch compiles first in a process runs faster, so each of these is a case.
    "mlp-1b-batch-1": functools.partial(mlp, 2048, 8192, 1),
    "mlp-1b-batch-8": functools.partial(mlp, 2048, 8192, 8),
    "mlp-8b-batch-1": functools.partial(mlp, 4096, 14336, 1),
    "mlp-8b-batch-8": functools.partial(mlp, 4096, 14336, 8),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--device", default="cuda")
    parser.add_argument(
        "--tiny", action="store_true", help="small sizes and no torch.compile, to try the script"
    )
    parser.add_argument("--tune", action="store_true", help="let Inductor generate and tune its own products")
    args = parser.parse_args()
    torch._inductor.config.coordinate_descent_tuning = args.tune
    if len(args.case) > 1:
        command = [
            sys.executable,
            __file__,
            "--device",
            args.device,
            *["--tiny"] * args.tiny,
            *["--tune"] * args.tune,
            "--case",
        ]
        failed = [case for case in args.case if subprocess.call([*command, case]) != 0]
        for case in failed:
            print(json.dumps({"case": case, "failed": True}))
        return 1 if failed else 0
    torch.manual_seed(0)
    bench = Bench(args.device, args.tiny)
    for result in CASES[args.case[0]](bench):
        print(json.dumps({"case": args.case[0], "device": str(bench.device)} | result), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
