"""Runs the paper's workloads beside the roof and the PyTorch baseline's best variant, on one card.

Writes every raw line to FOLDER/results.jsonl as it comes, then a chart to FOLDER/speed.svg, and prints the
table. That takes under 20 minutes. What failed may have been the baseline's best, so it is named after the
table. A whole run that failed makes the exit status 1. The part `vllm` runs only if it is named.

    python bench/paper_table.py --output results
    python bench/paper_table.py --output results --parts table --models llama-3.2-1b --batches 1 8
    python bench/paper_table.py --output results --parts vllm --vllm-python vllm-env/bin/python
"""

import argparse
import json
import shlex
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

from svg import picture, text
from torch_baseline.command_line import SOME_VARIANT_FAILED, VLLM_FORMATS, count

Line = dict[str, Any]
Command = list[str]

HERE = Path(__file__).parent
RESULTS = "results.jsonl"
MODELS = ["llama-3.2-1b", "qwen3-1.7b", "llama-3.1-8b", "qwen3-8b"]
PARTS = ["table", "ablations", "uneven", "adapters"]
ABLATIONS = ["run_ahead=0", "polled_links=0", "local_links=0"]
CONTEXT = 128
UNEVEN = ",".join(["16384"] + ["128"] * 7)
EVEN = ",".join(["2160"] * 8)  # as many tokens
RANKS = ["16", "8,16,32,64"]
LORA_METHODS = ["bmm", "masked", "fused"]
VARIANT_KEYS = ["model", "contexts", "ranks", "attention", "lora", "inductor"]
OUR_OPTIONS = {"bf16": "none,packed12", "fp8": "fp8", "int4": "int4"}  # for each of vLLM's formats


def runs_for(model: str, parts: list[str], batches: list[int]) -> tuple[list[Command], list[Command]]:
    """The flags of our runs and of the baseline's.

    What PyTorch compiles first in a process runs some percent faster, so each of its cases has a process.
    """
    ours: list[Command] = []
    theirs: list[Command] = []
    with_adapters = "adapters" in parts and "llama" in model
    plain = sorted({*(batches if "table" in parts else []), *([8] if with_adapters else [])})
    if plain:
        ours.append(["--batch", ",".join(map(str, plain))])
        theirs += [["--batches", str(batch)] for batch in plain]
    if 1 in plain:
        theirs.append(["--batches", "1", "--inductor", "coordinate_descent_tuning"])
    if "ablations" in parts:
        ours.append([flag for ablation in ABLATIONS for flag in ("--schedule", ablation)])
    if "uneven" in parts and "llama" in model:
        ours.append(["--contexts", EVEN, "--contexts", UNEVEN])
        ours.append(["--contexts", UNEVEN, "--schedule", "balance_attention=0"])
        theirs += [["--uneven", contexts] for contexts in (EVEN, UNEVEN)]
    if with_adapters:
        for ranks in RANKS:
            ours.append(["--batch", "8", "--adapters", "8", "--rank", ranks])
            theirs += [["--batches", "8", "--ranks", ranks, "--lora", way] for way in LORA_METHODS]
    return ours, theirs


def runs_beside_vllm(args: argparse.Namespace) -> Iterator[tuple[Line, Command]]:
    """The two engines take turns, so that the card is in the same state for both."""
    batches, prompts = [*map(str, args.batches)], [*map(str, args.prefill)]
    for model, weights in product(args.models, args.formats):
        ours = [args.bench, "--json", "--device", "cuda", "--model", model, "--repeats", "3"]
        ours += ["--quantization", OUR_OPTIONS[weights]]
        for case in (["--batch", ",".join(batches)], ["--steps", "8", "--prefill", ",".join(prompts)]):
            yield {"system": "vdcores", "beside_vllm": weights}, ours + case
        theirs = [args.vllm_python, str(HERE / "vllm_decode.py"), "--model", model, "--format", weights]
        yield (
            {"system": "vllm"},
            [*theirs, "--bench", args.bench, "--batches", *batches, "--prefill", *prompts],
        )


def lines_of(command: Command) -> list[Line]:
    """What a run prints, and a line with "failed" if it timed nothing or ended early."""
    run = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    lines = [json.loads(line) for line in run.stdout.splitlines() if line.startswith("{")]
    errors = sum("error" in line for line in lines)
    if errors == len(lines) or run.returncode != (SOME_VARIANT_FAILED if errors else 0):
        lines.append({"failed": shlex.join(command), "status": run.returncode})
    return lines


def measure(args: argparse.Namespace) -> Iterator[Line]:
    ours: list[Command] = []
    theirs: list[Command] = []
    baseline = [sys.executable, str(HERE / "torch_decode.py"), "--steps", "32"]
    for model in args.models:
        our_flags, their_flags = runs_for(model, args.parts, args.batches)
        in_bf16 = [args.bench, "--json", "--device", "cuda", "--model", model, "--quantization", "none"]
        ours += [[*in_bf16, *flags] for flags in our_flags]
        theirs += [[*baseline, "--models", model, *flags] for flags in their_flags]
    # Compiling takes far longer than timing, so one-layer models fill the compile cache side by side.
    print("compiling the baseline", file=sys.stderr)
    with ThreadPoolExecutor(args.jobs) as pool:
        pool.map(lines_of, [[*command, "--layers", "1"] for command in theirs])
    runs = [({"system": "vdcores"}, run) for run in ours] + [({"system": "pytorch"}, run) for run in theirs]
    runs += runs_beside_vllm(args) if "vllm" in args.parts else ()
    for number, (labels, run) in enumerate(runs, 1):
        print(f"{number} of {len(runs)}: {shlex.join(run)}", file=sys.stderr)
        yield from (line | labels for line in lines_of(run))


def rows_of(lines: list[Line]) -> list[Line]:
    """Each of our lines, with the time of the baseline's fastest variant of that case, if it ran."""

    def best(ours: Line) -> float | None:
        case = ["model", "contexts", "ranks"]
        same = [
            line for line in lines if line["system"] == "pytorch" and all(line[k] == ours[k] for k in case)
        ]
        return min((line["ms_per_step"] for line in same if "error" not in line), default=None)

    own = (line for line in lines if line["system"] == "vdcores" and "beside_vllm" not in line)
    return [line | {"pytorch_ms": best(line)} for line in own]


def case_of(row: Line) -> str:
    """What sets a row apart from the paper's plain cases."""
    usual = {"contexts": {CONTEXT}, "ranks": set()}
    lists = [
        f"{key} {','.join(map(str, sorted(set(row[key]))))}" for key in usual if set(row[key]) != usual[key]
    ]
    return "; ".join(filter(None, [*lists, row["schedule"]]))


def print_table(rows: list[Line]) -> None:
    print("| Shape | Batch | Case | ms | Of the roof | PyTorch ms | Lead |\n" + "|---" * 7 + "|")
    for row in rows:
        ms, theirs = row["ms_per_step"], row["pytorch_ms"]
        baseline = f"{theirs:.3f} | {theirs / ms:.2f}" if theirs else " | "
        case = f"{row['model']} | {row['batch']} | {case_of(row)}"
        print(f"| {case} | {ms:.3f} | {row['roof_ms'] / ms:.1%} | {baseline} |")


def print_means(rows: list[Line]) -> None:
    groups = {row["model"]: [other for other in rows if other["model"] == row["model"]] for row in rows}
    print("\n| Shape | Cases | Geometric mean of the lead |\n" + "|---" * 3 + "|")
    for name, group in (groups | {"All": rows}).items():
        lead = statistics.geometric_mean(row["pytorch_ms"] / row["ms_per_step"] for row in group)
        print(f"| {name} | {len(group)} | {lead:.3f} |")


def print_beside_vllm(lines: list[Line]) -> None:
    def timed(line: Line) -> tuple[str, float]:
        if "ttft_ms" in line:
            return f"First token of {line['prefill']}", line["ttft_ms"]
        return f"Batch {line['batch']}", line["ms_per_step"]

    peers = {(a["model"], a["format"], timed(a)[0]): timed(a)[1] for a in lines if a["system"] == "vllm"}
    print("\n| Shape | Case | Our format | ms | vLLM's format | vLLM ms | Lead |\n" + "|---" * 7 + "|")
    for line in (line for line in lines if "beside_vllm" in line):
        case, ms = timed(line)
        theirs = peers.get((line["model"], line["beside_vllm"], case))
        peer = f"{theirs:.3f} | {theirs / ms:.2f}" if theirs else " | "
        print(f"| {line['model']} | {case} | {line['format']} | {ms:.3f} | {line['beside_vllm']} | {peer} |")


def print_failures(lines: list[Line]) -> None:
    for line in lines:
        if "failed" in line:
            print(f"\nFailed with status {line['status']}: {line['failed']}")
        elif "error" in line:
            variant = {key: line[key] for key in VARIANT_KEYS if line.get(key)}
            print(f"\nA variant of the baseline failed: {variant}: {line['error'].splitlines()[0]}")


def chart(rows: list[Line]) -> str:
    """Two bars for each row: our share of the roof, and the baseline's."""
    left, width, pitch, top = 170, 480, 30, 52
    height = top + pitch * len(rows) + 8
    shapes = [
        text(
            left, 18, f"Decoding, as a share of the memory roof of {rows[0]['format']}; {rows[0]['device']}"
        ),
        text(left, 40, "■ VDCores", colour="#1f6fb5")
        + text(left + 90, 40, "■ PyTorch in bf16", colour="#777"),
        f'<path d="M{left + width} {top - 6}V{height - 8}" stroke="#222" stroke-dasharray="3"/>',
        text(left + width, 40, "roof", "middle"),
    ]
    for index, row in enumerate(rows):
        y = top + index * pitch
        shapes.append(text(left - 8, y + 16, f"{row['model']}, batch {row['batch']}", "end"))
        for offset, key, colour in ((0, "ms_per_step", "#1f6fb5"), (12, "pytorch_ms", "#aaa")):
            length = width * row["roof_ms"] / row[key]
            shapes.append(
                f'<rect x="{left}" y="{y + offset}" width="{length:.0f}" height="11" fill="{colour}"/>'
            )
        shapes.append(text(left + width + 8, y + 16, f"{row['pytorch_ms'] / row['ms_per_step']:.2f} times"))
    return picture(left + width + 90, height, shapes)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--output", type=Path, required=True, metavar="FOLDER")
    add(
        "--parts",
        nargs="+",
        choices=[*PARTS, "vllm"],
        default=PARTS,
        help="uneven and adapters run only the Llamas",
    )
    add("--models", nargs="+", default=MODELS)
    add("--batches", nargs="+", type=count, default=[1, 2, 4, 8])
    add("--bench", default=str(HERE.parent / "build" / "vdcores-bench"))
    add("--jobs", type=count, default=8, help="processes that compile the baseline")
    add("--vllm-python", default=sys.executable, metavar="PATH", help="a Python that has vLLM")
    add("--formats", nargs="+", choices=VLLM_FORMATS, default=VLLM_FORMATS, help="vLLM's")
    add(
        "--prefill",
        nargs="+",
        type=count,
        default=[128, 2048, 8192],
        metavar="N",
        help="prompts, beside vLLM",
    )
    args = parser.parse_args()

    results = args.output / RESULTS
    if results.is_file() and "ms_per_step" in results.read_text("utf-8"):
        parser.error(f"{results} holds an earlier run; give another --output")
    if not shutil.which(args.bench):
        parser.error(f"{args.bench} is not a program; run `make build`, or give --bench")
    if not shutil.which(args.vllm_python):
        parser.error(f"--vllm-python: {args.vllm_python} is not a program")
    if "vllm" not in args.parts and not any(
        runs_for(model, args.parts, args.batches)[0] for model in args.models
    ):
        parser.error("nothing to run: uneven and adapters run only the Llamas")
    try:
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output: {error}")
    return args


def main() -> int:
    args = parse_args()
    lines = []
    with (args.output / RESULTS).open("w", encoding="utf-8") as raw:
        for line in measure(args):
            lines.append(line)
            print(json.dumps(line), file=raw, flush=True)
    timed = [line for line in lines if "failed" not in line]
    if rows := rows_of(timed):
        print_table(rows)
    if plain := [row for row in rows if row["pytorch_ms"] and not case_of(row)]:
        print_means(plain)
        (args.output / "speed.svg").write_text(chart(plain), "utf-8")
    if "vllm" in args.parts:
        print_beside_vllm(timed)
    print_failures(lines)
    all_ran = not any("failed" in line for line in lines)
    return 0 if all_ran and all(row["pytorch_ms"] or row["schedule"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
