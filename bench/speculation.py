"""Measures speculation on real weights and real text: tokens a round, and the speed-up at batch 1.

The texts are this project's own code and docs, as they are in the working tree.
"""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vdcores import SamplingParams
from vdcores._core import Output
from vdcores.model import Model

ROOT = Path(__file__).parents[1]


def _start_of(path: str, characters: int) -> str:
    return (ROOT / path).read_text()[:characters].rpartition("\n")[0]


def tasks() -> dict[str, list[str]]:
    edit = "{}. Answer with the whole code.\n\n```python\n{}\n```"
    document = "Read this page, and then answer from it.\n\n{}\n\nQuestion: {}"
    return {
        "editing code": [
            edit.format("Rename `x` to `inputs`", _start_of("examples/llama.py", 900)),
            edit.format("Add a comment to each function", _start_of("python/vdcores/files.py", 900)),
        ],
        "answering from a document": [
            document.format(_start_of("docs/architecture.md", 1700), "What does the memory core do?"),
            document.format(_start_of("docs/emulator.md", 1700), "What does the emulator model?"),
        ],
        "open chat": ["Why is the sky blue?", "Suggest a plan for a weekend in the mountains."],
    }


@dataclass
class Tally:
    """Of the steps after each reply's first token."""

    tokens: int = 0
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    seconds: float = 0.0


def measure(model: Model, prompts: list[str], params: SamplingParams, clock: Callable[[], float]) -> Tally:
    tally = Tally()
    for prompt in prompts:
        model.engine.add(
            **model.prepare_chat([{"role": "user", "content": prompt}], params, None).options_of(0)
        )
        outputs: list[Output] = []
        while not outputs:
            outputs = model.engine.step()
        started = clock()
        while not outputs[-1].finish_reason:
            outputs = model.engine.step()
            tally.tokens += len(outputs)
            tally.rounds += 1
        tally.seconds += clock() - started
        if outputs[-1].error:
            raise RuntimeError(outputs[-1].error)
        tally.drafted += outputs[-1].drafted_tokens
        tally.accepted += outputs[-1].accepted_tokens
        while model.engine.has_work():
            model.engine.step()
    return tally


def measure_tasks(flags: argparse.Namespace, config: dict[str, Any]) -> dict[str, Tally]:
    sizes = {"max_num_seqs": 1, "max_model_len": 4096} | ({"threads": 1} if flags.cpu_time else {})
    model = Model(flags.model, device=flags.device, speculative_config=config, **sizes)
    clock = time.process_time if flags.cpu_time else time.perf_counter
    params = SamplingParams(max_tokens=flags.max_tokens, temperature=flags.temperature, seed=0)
    measure(model, ["Hello."], SamplingParams(max_tokens=8), clock)
    return {task: measure(model, prompts, params, clock) for task, prompts in tasks().items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument(
        "--speculative-config", type=json.loads, action="append", required=True, metavar="JSON"
    )
    parser.add_argument("--device", default="auto")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--untimed", action="store_true", help="leaves out the plain run and the speed-up")
    parser.add_argument("--cpu-time", action="store_true", help="for a shared CPU: one thread's own time")
    flags = parser.parse_args()
    if flags.cpu_time and flags.device != "cpu":
        parser.error("--cpu-time needs --device cpu")
    plain = {} if flags.untimed else measure_tasks(flags, {"method": "none"})
    for config in flags.speculative_config:
        for task, tally in measure_tasks(flags, config).items():
            line = {"task": task, "speculative_config": config, "tokens": tally.tokens}
            line |= {"drafted_tokens": tally.drafted, "accepted_tokens": tally.accepted}
            line["tokens_per_round"] = round(tally.tokens / tally.rounds, 2)
            if base := plain.get(task):
                line["tokens_per_second"] = round(tally.tokens / tally.seconds, 1)
                line["speed_up"] = round(tally.tokens / tally.seconds * base.seconds / base.tokens, 2)
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
